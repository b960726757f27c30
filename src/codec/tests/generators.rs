//! Generators of typical cache values.

use fastrand::Rng;

pub type ValueGenerator = fn(&mut Rng) -> Vec<u8>;

pub const VALUE_GENERATORS: [ValueGenerator; 5] =
    [generate_account, generate_product, generate_log_line, generate_java_object, generate_html_page];

pub fn generate_random_bytes(rng: &mut Rng, len: usize) -> Vec<u8> {
    std::iter::repeat_with(|| rng.u8(..)).take(len).collect()
}

pub fn generate_token(rng: &mut Rng) -> Vec<u8> {
    (0..rng.usize(24..60)).map(|_| rng.alphanumeric() as u8).collect()
}

/// Returns one of 100 random words from the vocabulary that `language_seed` determines.
fn generate_word(rng: &mut Rng, language_seed: u64) -> String {
    let mut letter_rng = Rng::with_seed(language_seed * 1000 + rng.u64(..100));
    (0..letter_rng.usize(5..12)).map(|_| letter_rng.lowercase()).collect()
}

fn generate_words(rng: &mut Rng, language_seed: u64, word_count: usize) -> String {
    (0..word_count).map(|_| generate_word(rng, language_seed)).collect::<Vec<_>>().join(" ")
}

pub fn generate_account(rng: &mut Rng) -> Vec<u8> {
    let id = rng.u32(..);
    let name = generate_word(rng, 1);
    let city = generate_word(rng, 2);
    let is_staff = rng.bool();
    format!(
        r#"{{"id":{id},"username":"{name}","email":"{name}@example.org","is_staff":{is_staff},"preferences":{{"theme":"dark","newsletter":false}},"home_town":"{city}"}}"#
    )
    .into()
}

pub fn generate_product(rng: &mut Rng) -> Vec<u8> {
    generate_product_in_language(rng, 3)
}

pub fn generate_product_in_language(rng: &mut Rng, language_seed: u64) -> Vec<u8> {
    let id = rng.u32(..);
    let title = generate_words(rng, language_seed, 2);
    let price_cents = rng.u16(..);
    let text = generate_words(rng, language_seed, 12);
    format!(
        r#"{{"id":{id},"title":"{title}","price_cents":{price_cents},"currency":"EUR","availability":"in_stock","shipping_class":"parcel","description":"{text}"}}"#
    )
    .into()
}

pub fn generate_log_line(rng: &mut Rng) -> Vec<u8> {
    let host = rng.u8(..);
    let second = rng.u8(..60);
    let path = generate_word(rng, 4);
    let response_bytes = rng.u16(..);
    format!(
        r#"10.0.3.{host} - - [04/Jan/2027:20:15:{second:02} +0000] "GET /shop/{path} HTTP/1.1" 200 {response_bytes} "Mozilla/5.0 (X11; Linux x86_64) Gecko/20100101""#
    )
    .into()
}

/// Returns a value that resembles Java object serialization.
pub fn generate_java_object(rng: &mut Rng) -> Vec<u8> {
    let class_descriptor = b"\xac\xed\0\x05sr\0\x18org.example.cart.Session\x02\0\x03J\0\x07createdI\0\x05itemsL\0\x05ownert\0\x12Ljava/lang/String;xp";
    let created_at = u64::from(rng.u32(..));
    let item_count = rng.u32(..20);
    let owner = generate_word(rng, 5);
    [
        class_descriptor,
        &created_at.to_be_bytes()[..],
        &item_count.to_be_bytes(),
        &[b't', 0, owner.len() as u8],
        owner.as_bytes(),
    ]
    .concat()
}

pub fn generate_html_page(rng: &mut Rng) -> Vec<u8> {
    let title = generate_words(rng, 6, 3);
    let menu = generate_words(&mut Rng::with_seed(0), 7, 60);
    let word_count = rng.usize(20..200);
    let text = generate_words(rng, 6, word_count);
    format!(
        r#"<!DOCTYPE html><html lang="en"><head><meta charset="utf-8"><title>{title}</title><link rel="stylesheet" href="/site.css"></head><body><nav>{menu}</nav><main>{text}</main></body></html>"#
    )
    .into()
}
