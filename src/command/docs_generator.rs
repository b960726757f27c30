//! Generates `docs/commands.md` from the command table, and tests that the file is up to date.

use std::fmt::Write;

use super::spec::{CommandFlags, CommandSpec};
use super::{syntax, table};

const DOCS_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/commands.md");
const REGENERATE_COMMAND: &str = "UPDATE_DOCS=1 cargo test --lib commands_page";

fn generate_page() -> String {
    let mut page = format!(
        "# Commands\n\n\
         <!-- Generated from the command table by `{REGENERATE_COMMAND}`. -->\n\n\
         Commands have the same arguments and replies as in Redis 7.4, or 8.8 if they are newer, except for the documented\n\
         [differences](differences.md). The categories are those that [ACL rules](security.md) can name.\n\n\
         `[a]` is optional, `<a | b>` is a choice, and `a...` may be repeated.\n"
    );
    let mut groups: Vec<(&str, Vec<&CommandSpec>)> = Vec::new();
    for command in table::get_all_commands()
        .iter()
        .filter(|command| !command.flags.contains(CommandFlags::GENERATED_HELP) && !command.is_container())
    {
        match groups.iter_mut().find(|(group, _)| *group == command.group) {
            Some((_, commands)) => commands.push(command),
            None => groups.push((command.group, vec![command])),
        }
    }
    for (group, mut commands) in groups {
        commands.sort_by_key(|command| command.name);
        writeln!(
            page,
            "\n## {}\n\n| Command | What it does | Categories |\n|---|---|---|",
            format_group_title(group)
        )
        .unwrap();
        for command in commands {
            let name = command.name.replace('|', " ").to_uppercase();
            writeln!(
                page,
                "| `{}` | {} | {} |",
                syntax::format_usage(&name, command.syntax).replace('|', "\\|"),
                command.summary,
                command.get_acl_categories().join(", ")
            )
            .unwrap();
        }
    }
    page
}

fn format_group_title(group: &str) -> String {
    match group {
        "generic" => "Keys".into(),
        "pubsub" => "Pub/sub".into(),
        _ => group[..1].to_uppercase() + &group[1..].replace('-', " "),
    }
}

#[test]
fn commands_page_matches_command_table() {
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(DOCS_PATH, generate_page()).unwrap();
    }
    assert!(
        std::fs::read_to_string(DOCS_PATH).unwrap() == generate_page(),
        "docs/commands.md is stale: run `{REGENERATE_COMMAND}`"
    );
}
