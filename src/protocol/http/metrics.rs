//! Serves the INFO fields as Prometheus metrics, and as JSON for the dashboard.

use std::collections::BTreeMap;

use serde_json::{Map, json};

use super::error::HttpError;
use super::session::HttpSession;
use super::{HttpResult, body};
use crate::command::instrumentation::info::{InfoBuilder, InfoField, InfoSection, InfoValue};
use crate::command::{AclMode, LATENCY_BOUNDS_NS};
use crate::resp::OwnedArgs;

const LATENCY_METRIC_NAME: &str = "larder_command_duration_seconds";

/// Builds all INFO sections. Requires permission to run INFO.
async fn collect_info_sections(
    http_session: &mut HttpSession,
) -> Result<Vec<(&'static InfoSection, InfoBuilder)>, HttpError> {
    let arguments = OwnedArgs::from_iter(["INFO"]);
    let sections = http_session.run_with_handler(AclMode::Enforce, arguments.as_args(), |context| {
        let with_stored_sizes = context.session.can_see_stored_sizes();
        Ok(InfoSection::get_all_sections()
            .iter()
            .map(|section| (section, section.build_fields(context.server, with_stored_sizes)))
            .collect())
    });
    sections.await
}

pub async fn handle_metrics(http_session: &mut HttpSession) -> HttpResult {
    let mut metric_families = BTreeMap::new();
    let mut add_sample = |InfoField { value, metric, .. }: &InfoField, labels: &str| {
        if let Some((metric, number)) = metric.zip(value.to_f64()) {
            let name = format!("larder_{}", metric.name);
            let metric_type = if name.ends_with("_total") { "counter" } else { "gauge" };
            *metric_families
                .entry(metric.name)
                .or_insert_with(|| format_metric_header(&name, metric_type, metric.help_text)) +=
                &format!("{name}{labels} {number}\n");
        }
    };
    for (_, builder) in collect_info_sections(http_session).await? {
        for field in &builder.fields {
            add_sample(field, "");
        }
        for group in &builder.labeled_groups {
            let labels = format!("{{{}={}}}", group.label_name, json!(group.id));
            for field in &group.builder.fields {
                add_sample(field, &labels);
            }
        }
    }
    let mut metrics_text: String = metric_families.into_values().collect();

    let latency_histogram = http_session.get_server().stats.build_latency_histogram();
    let mut cumulative_count = 0;
    metrics_text += &format_metric_header(
        LATENCY_METRIC_NAME,
        "histogram",
        "Command execution time. Constant-time commands are sampled.",
    );
    for (upper_bound, bucket_count) in iter_latency_bounds()
        .map(|upper_bound| upper_bound.to_string())
        .chain(["+Inf".into()])
        .zip(latency_histogram.bucket_counts)
    {
        cumulative_count += bucket_count;
        metrics_text += &format!("{LATENCY_METRIC_NAME}_bucket{{le=\"{upper_bound}\"}} {cumulative_count}\n");
    }
    metrics_text += &format!(
        "{LATENCY_METRIC_NAME}_sum {}\n{LATENCY_METRIC_NAME}_count {cumulative_count}\n",
        latency_histogram.total_duration.as_secs_f64()
    );
    Ok(body::build_uncached_response("text/plain; version=0.0.4; charset=utf-8", metrics_text))
}

fn format_metric_header(name: &str, metric_type: &str, help: &str) -> String {
    format!("# HELP {name} {help}\n# TYPE {name} {metric_type}\n")
}

/// Iterates over the upper bounds of the latency buckets, in seconds.
fn iter_latency_bounds() -> impl Iterator<Item = f64> {
    LATENCY_BOUNDS_NS.iter().map(|&nanoseconds| nanoseconds as f64 / 1e9)
}

pub async fn handle_stats(http_session: &mut HttpSession) -> HttpResult {
    let sections = collect_info_sections(http_session).await?;
    let mut stats: Map<_, _> = sections
        .iter()
        .map(|(section, builder)| (section.title.to_lowercase(), convert_fields_to_json(builder)))
        .collect();
    let bucket_counts = http_session.get_server().stats.build_latency_histogram().bucket_counts;
    stats.insert(
        "latency".into(),
        json!({ "bounds": iter_latency_bounds().collect::<Vec<_>>(), "counts": bucket_counts[..] }),
    );
    Ok(body::build_json_response(&stats.into()))
}

/// Converts the fields of `builder` to a JSON object, with the names and units of INFO.
fn convert_fields_to_json(builder: &InfoBuilder) -> serde_json::Value {
    let convert_value = |value: &InfoValue| match value {
        InfoValue::Text(field_text) => json!(field_text),
        InfoValue::Integer(number) => json!(number),
        InfoValue::Microseconds(duration) => json!(duration.as_micros() as u64),
        InfoValue::Float(_) | InfoValue::Seconds(_) => json!(value.to_f64()),
    };
    let fields = builder.fields.iter().map(|field| (field.name.to_owned(), convert_value(&field.value)));
    fields
        .chain(
            builder.labeled_groups.iter().map(|group| {
                (format!("{}{}", group.prefix, group.id), convert_fields_to_json(&group.builder))
            }),
        )
        .collect()
}
