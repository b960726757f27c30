//! Tests rule parsing, authorization, ACL files and the ACL log.

use super::rules::AclRuleError;
use super::*;

const COMMANDS: [(&str, &str); 7] = [
    ("get", "read"),
    ("set", "write"),
    ("select", "connection"),
    ("publish", "pubsub"),
    ("config", "slow"),
    ("config|get", "admin"),
    ("config|set", "admin"),
];

fn create_registry() -> UserRegistry {
    let create_entry =
        |(name, category): (&str, _)| CommandCatalogEntry { name: name.into(), categories: vec![category] };
    UserRegistry::new(CommandCatalog(COMMANDS.map(create_entry).into()))
}

fn set_rules(users: &UserRegistry, rules: &str) -> Result<(), AclRuleError> {
    users.set_user(b"ann", &rules.split(' ').map(str::as_bytes).collect::<Vec<_>>())
}

fn check_request<'a>(
    rules: &str,
    command_name: &str,
    request: AclRequest<'a>,
) -> Result<(), DenialReason<'a>> {
    let users = create_registry();
    set_rules(&users, rules).unwrap();
    let command_index = COMMANDS.iter().position(|&(name, _)| name == command_name);
    users.find_user(b"ann").unwrap().rules().check_request(&AclRequest { command_index, ..request })
}

fn create_key_request(name: &str, permissions: KeyPermissions) -> AclRequest<'_> {
    AclRequest { keys: vec![(name.as_bytes(), permissions)], ..AclRequest::default() }
}

#[test]
fn later_command_rules_override_earlier_ones() {
    let is_allowed = |rules, command| check_request(rules, command, AclRequest::default()).is_ok();
    assert!(is_allowed("+@all -@admin +CONFIG|GET", "config|get"));
    assert!(!is_allowed("+@all -@admin +config|get", "config|set"));
    assert!(!is_allowed("+config|get -config", "config|get"));
    assert!(is_allowed("-get +@read -debug +vadd", "get"));
    let check_select = |rules, first_argument| {
        check_request(rules, "select", AclRequest { first_argument, ..AclRequest::default() })
    };
    assert_eq!(check_select("+select|0", b"0"), Ok(()));
    assert_eq!(check_select("+select|0", b"1"), Err(DenialReason::Command));
    assert_eq!(check_select("+select|0 -@connection", b"0"), Err(DenialReason::Command));
}

#[test]
fn key_patterns_grant_read_write_or_both() {
    let rules = "+@all %R~r* %W~w* ~b*";
    assert_eq!(check_request(rules, "get", create_key_request("r1", KeyPermissions::READ)), Ok(()));
    assert_eq!(
        check_request(rules, "set", create_key_request("r1", KeyPermissions::WRITE)),
        Err(DenialReason::Key(b"r1"))
    );
    assert_eq!(
        check_request(rules, "set", create_key_request("w1", KeyPermissions::all())),
        Err(DenialReason::Key(b"w1"))
    );
    assert_eq!(check_request(rules, "set", create_key_request("b1", KeyPermissions::all())), Ok(()));
    assert_eq!(check_request(rules, "get", create_key_request("w1", KeyPermissions::empty())), Ok(()));
    assert_eq!(
        check_request(rules, "get", create_key_request("x", KeyPermissions::empty())),
        Err(DenialReason::Key(b"x"))
    );
    let create_all_keys_request =
        |permissions| AclRequest { key_prefixes: vec![(&b""[..], permissions)], ..AclRequest::default() };
    assert_eq!(check_request("+@all %R~*", "get", create_all_keys_request(KeyPermissions::READ)), Ok(()));
    assert_eq!(
        check_request("+@all %R~* ~a*", "set", create_all_keys_request(KeyPermissions::WRITE)),
        Err(DenialReason::Key(b"*"))
    );
}

#[test]
fn one_selector_must_allow_the_whole_request() {
    let rules = "+get ~a ( +set ~b )";
    assert_eq!(check_request(rules, "set", create_key_request("b", KeyPermissions::WRITE)), Ok(()));
    assert_eq!(
        check_request(rules, "set", create_key_request("a", KeyPermissions::WRITE)),
        Err(DenialReason::Key(b"a"))
    );
    assert_eq!(
        check_request(rules, "get", create_key_request("b", KeyPermissions::READ)),
        Err(DenialReason::Key(b"b"))
    );
}

#[test]
fn channel_pattern_requires_identical_rule() {
    let check_channel = |channel| {
        check_request("+@all &n*", "publish", AclRequest { channels: vec![channel], ..AclRequest::default() })
    };
    assert_eq!(check_channel(ChannelTarget::Name(b"news")), Ok(()));
    assert_eq!(check_channel(ChannelTarget::Pattern(b"n*")), Ok(()));
    assert_eq!(check_channel(ChannelTarget::Pattern(b"ne*")), Err(DenialReason::Channel(b"ne*")));
}

#[test]
fn invalid_rule_leaves_user_unchanged() {
    let users = create_registry();
    set_rules(&users, "on >secret").unwrap();
    let lines_before = users.format_users();
    for invalid_rule in
        ["+gett", "+@nope", "+config|nope", "-select|0", "%X~a", "#abc", "<other", "(+get", "(on)", "~a\nb"]
    {
        assert!(set_rules(&users, &format!("off +@all {invalid_rule}")).is_err(), "{invalid_rule}");
    }
    assert_eq!(users.format_users(), lines_before);
}

#[test]
fn authentication_requires_enabled_user_and_correct_password() {
    let users = create_registry();
    let can_authenticate = |password: &str| users.authenticate_user(b"ann", password.as_bytes()).is_some();
    assert!(!can_authenticate(""));
    set_rules(&users, ">one >Two").unwrap();
    assert!(!can_authenticate("one"));
    set_rules(&users, "on <one").unwrap();
    assert_eq!(
        [can_authenticate("one"), can_authenticate("two"), can_authenticate("Two")],
        [false, false, true]
    );
}

#[test]
fn rule_changes_apply_to_authenticated_user() {
    let users = create_registry();
    set_rules(&users, "on nopass +@all ~* &*").unwrap();
    let user = users.authenticate_user(b"ann", b"").unwrap();
    assert!(user.is_unrestricted());
    set_rules(&users, "-config|set").unwrap();
    assert!(!user.is_unrestricted());
    users.load_users(b"user bob", None).unwrap();
    assert!(user.is_removed() && !user.rules().root_selector.allows_key(b"k", KeyPermissions::READ));
}

#[test]
fn acl_file_cannot_override_requirepass() {
    for text in ["", "\u{feff}# Ours.\r\n\r\nUSER default on nopass +@all\r\n"] {
        let users = create_registry();
        users.load_users(text.as_bytes(), Some(b"secret")).unwrap();
        assert!(
            users.is_anonymous(&users.get_initial_user())
                && users.authenticate_user(b"default", b"secret").is_some()
        );
    }
}

#[test]
fn acl_file_errors_include_line_number_but_no_password() {
    for line in ["user ann >my hunter2", "user ann <hunter2", "ann >hunter2", "user ann (>hunter2)"] {
        let error = create_registry().load_users(format!("user bob\n{line}").as_bytes(), None).unwrap_err();
        assert!(error.starts_with("line 2: ") && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn serialized_rules_round_trip() {
    const RULES: &str = "on off nopass >a <a reset resetpass ~* %R~* %W~* ~a %R~b resetkeys &* &c resetchannels +@all \
        -@all +get -get +@admin -@admin +config -config +config|get -config|set +select|0 -select (+set) (~a) \
        clearselectors";
    let rules: Vec<_> = RULES.split(' ').collect();
    let mut rng = fastrand::Rng::with_seed(5);
    let original_registry = create_registry();
    let copied_registry = create_registry();
    set_rules(&original_registry, "on").unwrap();
    for _ in 0..2000 {
        // Some rules are rejected, such as a pattern after `~*`.
        let _ = set_rules(&original_registry, rules[rng.usize(..rules.len())]);
        copied_registry.load_users(&original_registry.format_users().join(&b'\n'), None).unwrap();
        assert_eq!(copied_registry.format_users(), original_registry.format_users());
        for command_index in 0..COMMANDS.len() {
            let request = AclRequest {
                command_index: Some(command_index),
                first_argument: b"0",
                ..AclRequest::default()
            };
            let authorize_request =
                |users: &UserRegistry| users.find_user(b"ann").unwrap().rules().check_request(&request);
            assert_eq!(authorize_request(&copied_registry), authorize_request(&original_registry));
        }
    }
}

#[test]
fn log_groups_repeated_denials_and_keeps_newest_entries() {
    let mut log = AclLog::default();
    for (object, now_ms) in [("a", 0), ("b", 1), ("a", 2), ("a", 70_000)] {
        let denial = AclDenial::new("key", "toplevel", object.as_bytes(), b"ann");
        log.record_denial(denial, Vec::new(), now_ms, 2);
    }
    assert_eq!(
        log.entries
            .iter()
            .map(|create_entry| (create_entry.id, create_entry.denial_count))
            .collect::<Vec<_>>(),
        [(2, 1), (0, 2)]
    );
    assert_eq!(log.count_denials("key"), 4);
}

#[test]
fn names_from_newer_servers_neither_grant_nor_deny_commands() {
    let names =
        "delifeq himport arget commandlog commandlog|get config|info client|capa json.get @array @search";
    for name in names.split(' ') {
        for (command, _) in COMMANDS {
            let is_allowed = |rules: String| check_request(&rules, command, AclRequest::default()).is_ok();
            assert!(!is_allowed(format!("alldbs resetroles +{name} (alldbs +{name})")), "{name} {command}");
            assert!(is_allowed(format!("+@all -{name}")), "{name} {command}");
        }
    }
}

#[test]
fn restrictions_that_cannot_be_enforced_are_rejected() {
    for (line, expected) in [
        ("user ann on +@all db=0,1", "Database rules"),
        ("user ann on +@all resetdbs", "Database rules"),
        ("user ann on (+get DB=1)", "Database rules"),
        ("user ann on role=reader", "Roles"),
        ("role reader +get", "Roles"),
        ("user ann on +@all -config|sett", "Unknown command"),
    ] {
        let error = create_registry().load_users(line.as_bytes(), None).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_comment_in_any_encoding_ends_at_any_line_ending() {
    for line_ending in ["\n", "\r\n", "\r"] {
        let users = create_registry();
        users
            .load_users(&[b"# caf\xe9", line_ending.as_bytes(), b"user default off"].concat(), None)
            .unwrap();
        assert!(!users.allows_passwordless_login(), "{line_ending:?}");
    }
}
