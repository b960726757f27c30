//! Server metrics, collected in one form for INFO, `/metrics` and the dashboard.

mod sections;

use std::borrow::Cow;
use std::fmt::{NumBuffer, Write};
use std::time::Duration;

use crate::command::context::CommandContext;
use crate::command::server_state::ServerState;

/// The initial capacity of a section's field list, which avoids most reallocations.
const SECTION_FIELD_CAPACITY: usize = 32;

/// A section of INFO. The `sections` module defines them.
pub struct InfoSection {
    pub title: &'static str,
    /// True if INFO includes the section when it has no arguments.
    pub is_default: bool,
    collector: fn(&ServerState, &mut InfoBuilder),
}

#[derive(Default)]
pub struct InfoBuilder {
    pub fields: Vec<InfoField>,
    pub labeled_groups: Vec<LabeledFields>,
}

pub struct InfoField {
    /// The field name in INFO.
    pub name: &'static str,
    pub value: InfoValue,
    pub metric: Option<MetricDescriptor>,
    is_size_sensitive: bool,
}

/// The Prometheus name and help text of a field. It is a counter if `name` ends in `_total`, else a gauge.
#[derive(Clone, Copy)]
pub struct MetricDescriptor {
    pub name: &'static str,
    pub help_text: &'static str,
}

/// The fields of one labeled instance, such as a database in `db0:keys=5,expires=1`.
pub struct LabeledFields {
    /// The text before `id` in INFO.
    pub prefix: &'static str,
    /// The name of the Prometheus label whose value is `id`.
    pub label_name: &'static str,
    pub id: String,
    pub builder: InfoBuilder,
}

pub enum InfoValue {
    Text(Cow<'static, str>),
    Integer(u64),
    /// Non-negative. Formatted with two decimals.
    Float(f64),
    Seconds(Duration),
    Microseconds(Duration),
}

impl InfoSection {
    pub fn get_all_sections() -> &'static [Self] {
        sections::SECTIONS
    }

    /// Returns the section's fields that the session of `context` is permitted to see.
    pub fn collect_fields(&self, context: &mut CommandContext) -> InfoBuilder {
        let build_section = || self.build_fields(context.server, context.session.can_see_stored_sizes());
        // The key counts are sums over all workers, which must not be in the middle of a command.
        if self.title == "Keyspace" {
            context.store.run_exclusively(|_| build_section())
        } else {
            build_section()
        }
    }

    /// Returns the section's fields, omitting size-sensitive ones unless `includes_stored_sizes`.
    pub fn build_fields(&self, server: &ServerState, includes_stored_sizes: bool) -> InfoBuilder {
        let mut builder =
            InfoBuilder { fields: Vec::with_capacity(SECTION_FIELD_CAPACITY), labeled_groups: Vec::new() };
        (self.collector)(server, &mut builder);
        builder.fields.retain(|field| includes_stored_sizes || !field.is_size_sensitive);
        builder
    }
}

impl InfoBuilder {
    /// Appends the fields to `text` in INFO format.
    pub fn write_lines(&self, output_text: &mut String) {
        for InfoField { name, value, .. } in &self.fields {
            output_text.extend([name, ":"]);
            value.append_text(output_text);
            output_text.push_str("\r\n");
        }
        for LabeledFields { prefix, id, builder, .. } in &self.labeled_groups {
            output_text.extend([prefix, id.as_str()]);
            for (index, InfoField { name, value, .. }) in builder.fields.iter().enumerate() {
                output_text.extend([if index == 0 { ":" } else { "," }, name, "="]);
                value.append_text(output_text);
            }
            output_text.push_str("\r\n");
        }
    }

    fn add_field(&mut self, name: &'static str, value: impl Into<InfoValue>) -> &mut InfoField {
        self.fields.push_mut(InfoField { name, value: value.into(), metric: None, is_size_sensitive: false })
    }

    fn add_labeled_group(
        &mut self,
        prefix: &'static str,
        label_name: &'static str,
        id: impl ToString,
    ) -> &mut Self {
        &mut self
            .labeled_groups
            .push_mut(LabeledFields { prefix, label_name, id: id.to_string(), builder: Self::default() })
            .builder
    }
}

impl InfoField {
    fn set_metric(&mut self, name: &'static str, help_text: &'static str) -> &mut Self {
        self.metric = Some(MetricDescriptor { name, help_text });
        self
    }

    /// Hides the field from users who could use it to infer values that they cannot read.
    fn mark_size_sensitive(&mut self) -> &mut Self {
        self.is_size_sensitive = true;
        self
    }
}

impl InfoValue {
    /// Returns the numeric value, with durations in seconds, or `None` for text.
    pub fn to_f64(&self) -> Option<f64> {
        match *self {
            Self::Text(_) => None,
            Self::Integer(number) => Some(number as f64),
            Self::Float(number) => Some(number),
            Self::Seconds(duration) | Self::Microseconds(duration) => Some(duration.as_secs_f64()),
        }
    }

    fn append_text(&self, output_text: &mut String) {
        let result = match self {
            Self::Text(string) if string.contains(['\r', '\n']) => {
                output_text.write_str(&string.replace(['\r', '\n'], " "))
            }
            Self::Text(string) => output_text.write_str(string),
            Self::Integer(number) => output_text.write_str(number.format_into(&mut NumBuffer::new())),
            Self::Float(number) => {
                // Formatting a float exactly costs as much as a whole section.
                let hundredths = (number * 100.0).round() as u64;
                write!(output_text, "{}.{:02}", hundredths / 100, hundredths % 100)
            }
            Self::Seconds(duration) => {
                write!(output_text, "{}.{:06}", duration.as_secs(), duration.subsec_micros())
            }
            Self::Microseconds(duration) => {
                output_text.write_str(duration.as_micros().format_into(&mut NumBuffer::new()))
            }
        };
        result.expect("writing to a String cannot fail");
    }
}

macro_rules! impl_from_for_info_value {
    ($($type:ty => $convert:expr,)*) => {
        $(impl From<$type> for InfoValue {
            fn from(value: $type) -> Self {
                $convert(value)
            }
        })*
    };
}

impl_from_for_info_value! {
    String => |text| InfoValue::Text(Cow::Owned(text)),
    &'static str => |text| InfoValue::Text(Cow::Borrowed(text)),
    u64 => InfoValue::Integer,
    usize => |number| InfoValue::Integer(number as u64),
    bool => |flag| InfoValue::Integer(u64::from(flag)),
    f64 => InfoValue::Float,
    Duration => InfoValue::Seconds,
}
