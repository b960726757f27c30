//! Generates realistic cache values: a fixed structure, common words and incompressible ids.

use std::{cell::LazyCell, iter, rc::Rc};

use fastrand::Rng;

const WORDS: [&str; 48] = [
    "the", "of", "and", "with", "for", "new", "steel", "cotton", "wooden", "small", "large", "light", "blue",
    "green", "black", "white", "kitchen", "garden", "travel", "office", "winter", "summer", "table", "lamp",
    "jacket", "bottle", "chair", "blanket", "kettle", "basket", "mirror", "shelf", "folding", "wireless",
    "classic", "compact", "durable", "washable", "handmade", "portable", "delivery", "warranty", "returns",
    "design", "storage", "handle", "cover", "frame",
];
const CITIES: [&str; 8] = ["Lagos", "Lima", "Oslo", "Osaka", "Pune", "Toronto", "Valencia", "Wellington"];
const STATES: [&str; 4] = ["active", "pending", "suspended", "archived"];
const LOCALES: [&str; 5] = ["en-US", "en-GB", "de-DE", "es-ES", "ja-JP"];

/// Returns an index in `0..item_count` from an approximate Zipf distribution with exponent 1.
pub fn sample_zipf(rng: &mut Rng, item_count: usize) -> usize {
    ((item_count as f64 + 1.0).powf(rng.f64()) as usize).clamp(1, item_count) - 1
}

pub fn generate_random_bytes(rng: &mut Rng, len_bytes: usize) -> Vec<u8> {
    let mut bytes = vec![0; len_bytes];
    rng.fill(&mut bytes);
    bytes
}

/// Returns a JSON product record of about 360 bytes.
pub fn generate_json_record(rng: &mut Rng) -> String {
    format!(
        concat!(
            r#"{{"id":{},"sku":"{}","name":"{}","description":"{}","status":"{}","#,
            r#""price":{{"amount":{}.{:02},"currency":"EUR"}},"stock":{{"warehouse":"{}","available":{},"#,
            r#""backorder":{}}},"tags":["{}","{}"],"locale":"{}","created_at":"{}","updated_at":"{}"}}"#
        ),
        rng.u32(..10_000_000),
        generate_hex_string(rng, 8),
        generate_phrase(rng, 3),
        generate_phrase(rng, 10),
        choose_option(rng, &STATES),
        rng.u32(1..500),
        rng.u32(..100),
        choose_option(rng, &CITIES),
        rng.u32(..1000),
        rng.bool(),
        choose_option(rng, &WORDS),
        choose_option(rng, &WORDS),
        choose_option(rng, &LOCALES),
        generate_timestamp(rng),
        generate_timestamp(rng),
    )
}

/// JSON records that are generated on first use.
pub type RecordPool = Rc<LazyCell<Vec<String>, Box<dyn FnOnce() -> Vec<String>>>>;

pub fn create_record_pool(record_count: usize) -> RecordPool {
    Rc::new(LazyCell::new(Box::new(move || {
        let mut rng = Rng::with_seed(1);
        iter::repeat_with(|| generate_json_record(&mut rng)).take(record_count).collect()
    })))
}

/// Returns an HTML search results page of about 16 KB.
pub fn generate_html_page(rng: &mut Rng) -> String {
    let title = generate_phrase(rng, 3);
    let mut page =
        format!(r#"<!doctype html><html lang="en"><head><title>{title}</title></head><body><nav>"#);
    for section in WORDS {
        page += &format!(r#"<a class="nav-link" href="/catalog/{section}">{section}</a>"#);
    }
    page += "</nav><main>";
    for _ in 0..36 {
        page += &format!(
            concat!(
                r#"<article class="card"><a href="/products/{}"><img loading="lazy" src="/images/{}.webp">"#,
                r#"<h2 class="card-title">{}</h2></a><p class="card-text">{}</p>"#,
                r#"<span class="price">{}.99</span><time datetime="{}"></time></article>"#
            ),
            rng.u32(..10_000_000),
            generate_hex_string(rng, 12),
            generate_phrase(rng, 3),
            generate_phrase(rng, 25),
            rng.u32(1..500),
            generate_timestamp(rng),
        );
    }
    page + "</main></body></html>"
}

/// Returns the field-value pairs of a user account hash.
pub fn generate_account_fields(rng: &mut Rng) -> [(&'static str, String); 10] {
    let login = format!("{}.{}{}", choose_option(rng, &WORDS), choose_option(rng, &WORDS), rng.u32(..1000));
    [
        ("id", rng.u32(..10_000_000).to_string()),
        ("email", format!("{login}@example.com")),
        ("username", login),
        ("status", choose_option(rng, &STATES).into()),
        ("city", choose_option(rng, &CITIES).into()),
        ("locale", choose_option(rng, &LOCALES).into()),
        ("avatar_url", format!("https://static.example.com/avatars/{}.png", generate_hex_string(rng, 12))),
        ("login_count", rng.u32(..500).to_string()),
        ("created_at", generate_timestamp(rng)),
        ("last_seen_at", generate_timestamp(rng)),
    ]
}

fn choose_option(rng: &mut Rng, options: &[&'static str]) -> &'static str {
    options[sample_zipf(rng, options.len())]
}

fn generate_phrase(rng: &mut Rng, word_count: usize) -> String {
    iter::repeat_with(|| choose_option(rng, &WORDS)).take(word_count).collect::<Vec<_>>().join(" ")
}

fn generate_hex_string(rng: &mut Rng, digit_count: usize) -> String {
    iter::repeat_with(|| rng.digit(16)).take(digit_count).collect()
}

fn generate_timestamp(rng: &mut Rng) -> String {
    let [year, month, day, hour, minute, second] =
        [2022..2027, 1..13, 1..29, 0..24, 0..60, 0..60].map(|range| rng.u32(range));
    format!("{year}-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}Z")
}
