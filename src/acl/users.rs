//! The user registry. Each connection holds its [`AclUser`], and rule changes apply from its next command.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;

use super::catalog::CommandCatalog;
use super::file;
use super::password::PasswordHash;
use super::rules::{AclRuleError, RuleContext, UserRules, is_valid_token};
use crate::config::Config;

const DEFAULT_USERNAME: &[u8] = b"default";

pub struct AclUser {
    name: Vec<u8>,
    /// True if the rules allow everything, so that the dispatcher can skip the ACL check.
    is_unrestricted: AtomicBool,
    is_removed: AtomicBool,
    rules: ArcSwap<UserRules>,
}

impl AclUser {
    fn new(name: &[u8], rules: UserRules) -> Arc<Self> {
        let is_unrestricted = rules.is_unrestricted().into();
        Arc::new(Self {
            name: name.into(),
            is_unrestricted,
            is_removed: false.into(),
            rules: ArcSwap::from_pointee(rules),
        })
    }

    pub fn name(&self) -> &[u8] {
        &self.name
    }

    #[inline]
    pub fn is_unrestricted(&self) -> bool {
        self.is_unrestricted.load(Relaxed)
    }

    /// Returns true if the user was deleted. It then has no permissions, and its connections must be closed.
    pub fn is_removed(&self) -> bool {
        self.is_removed.load(Relaxed)
    }

    pub fn rules(&self) -> Guard<Arc<UserRules>> {
        self.rules.load()
    }

    fn replace_rules(&self, rules: UserRules) {
        let is_unrestricted = rules.is_unrestricted();
        self.rules.store(Arc::new(rules));
        self.is_unrestricted.store(is_unrestricted, Relaxed);
    }
}

pub struct UserRegistry {
    catalog: CommandCatalog,
    allows_all_channels_by_default: AtomicBool,
    /// This lock also serializes rule changes.
    users_by_name: Mutex<BTreeMap<Vec<u8>, Arc<AclUser>>>,
    default_user: Arc<AclUser>,
    anonymous_user: Arc<AclUser>,
}

impl UserRegistry {
    /// Creates a registry with only the default user, which has all permissions and needs no password.
    pub fn new(catalog: CommandCatalog) -> Self {
        let context = RuleContext { catalog: &catalog, allows_all_channels: false };
        let default_user = AclUser::new(DEFAULT_USERNAME, create_default_rules(context));
        let anonymous_user = AclUser::new(DEFAULT_USERNAME, UserRules::new(context));
        let users_by_name = Mutex::new([(DEFAULT_USERNAME.into(), Arc::clone(&default_user))].into());
        Self {
            catalog,
            allows_all_channels_by_default: false.into(),
            users_by_name,
            default_user,
            anonymous_user,
        }
    }

    pub fn catalog(&self) -> &CommandCatalog {
        &self.catalog
    }

    /// Sets whether users and selectors that are created later start with access to all channels.
    pub fn grant_channels_by_default(&self, allows_all_channels: bool) {
        self.allows_all_channels_by_default.store(allows_all_channels, Relaxed);
    }

    pub fn default_user(&self) -> &Arc<AclUser> {
        &self.default_user
    }

    /// Returns the user of a new connection: the default user if it needs no password, or else the anonymous user.
    pub fn get_initial_user(&self) -> Arc<AclUser> {
        Arc::clone(if self.allows_passwordless_login() { &self.default_user } else { &self.anonymous_user })
    }

    /// Returns true if the default user is enabled and needs no password.
    pub fn allows_passwordless_login(&self) -> bool {
        self.default_user.rules().allows_passwordless_login()
    }

    /// Returns true if `user` is the placeholder for unauthenticated connections.
    pub fn is_anonymous(&self, user: &Arc<AclUser>) -> bool {
        Arc::ptr_eq(user, &self.anonymous_user)
    }

    pub fn authenticate_user(&self, name: &[u8], password: &[u8]) -> Option<Arc<AclUser>> {
        // Hash before the lookup, so that an unknown name takes as long as a wrong password.
        let candidate_hash = PasswordHash::from_password(password);
        self.find_user(name).filter(|user| user.rules().accepts_password(candidate_hash))
    }

    pub fn find_user(&self, name: &[u8]) -> Option<Arc<AclUser>> {
        self.users_by_name.lock().get(name).cloned()
    }

    pub fn list_usernames(&self) -> Vec<Vec<u8>> {
        self.users_by_name.lock().keys().cloned().collect()
    }

    /// Creates or updates the user `name`. If any of `rules` is invalid, nothing changes.
    pub fn set_user(&self, name: &[u8], rules: &[&[u8]]) -> Result<(), AclRuleError> {
        if name.is_empty() || !is_valid_token(name) {
            return Err(AclRuleError::InvalidUsername);
        }
        let mut users = self.users_by_name.lock();
        let updated_rules = match users.get(name) {
            Some(user) => user.rules().with_rules(rules, self.create_rule_context())?,
            None => {
                UserRules::new(self.create_rule_context()).with_rules(rules, self.create_rule_context())?
            }
        };
        upsert_user(&mut users, name, updated_rules);
        Ok(())
    }

    /// Replaces the default user's passwords with `password`. With `None`, it needs no password.
    pub fn set_default_password(&self, password: Option<&[u8]>) {
        let _guard = self.users_by_name.lock();
        let mut rules = UserRules::clone(&self.default_user.rules());
        rules.set_password(password);
        self.default_user.replace_rules(rules);
    }

    /// Removes the user `name`, and returns true if it existed. The default user is never removed.
    pub fn remove_user(&self, name: &[u8]) -> bool {
        name != DEFAULT_USERNAME
            && self.users_by_name.lock().remove(name).inspect(|user| self.revoke_user(user)).is_some()
    }

    /// Replaces all users with those of the ACL file or the `user` directives. On error, nothing changes.
    pub fn load_configured_users(&self, config: &Config) -> Result<(), String> {
        let (source_name, text) = match &config.aclfile {
            Some(path) => (format!("aclfile {}", path.display()), file::read_acl_file(path)),
            None => {
                let lines = config.user.iter().map(|rules| format!("user {}\n", rules.expose_secret()));
                ("the user directives".into(), Ok(String::from_iter(lines).into()))
            }
        };
        let text = text.map_err(|error| format!("{source_name}: {error}"))?;
        self.load_users(&text, config.get_password()).map_err(|error| format!("{source_name}, {error}"))
    }

    /// Replaces all users with those in the ACL file `text`. On error, nothing changes. `password` overrides the
    /// default user's passwords in `text`, so that no file can disable `requirepass`.
    pub(super) fn load_users(&self, text: &[u8], password: Option<&[u8]>) -> Result<(), String> {
        let mut loaded_rules = file::parse_acl_file(text, self.create_rule_context())?;
        let default_rules = loaded_rules
            .entry(DEFAULT_USERNAME.into())
            .or_insert_with(|| create_default_rules(self.create_rule_context()));
        if password.is_some() {
            default_rules.set_password(password);
        }
        let mut users = self.users_by_name.lock();
        for (_, user) in users.extract_if(.., |name, _| !loaded_rules.contains_key(name)) {
            self.revoke_user(&user);
        }
        for (name, rules) in loaded_rules {
            upsert_user(&mut users, &name, rules);
        }
        Ok(())
    }

    pub fn save_users(&self, path: &Path) -> io::Result<()> {
        file::write_acl_file(path, &self.format_users())
    }

    /// Serializes each user as one line of an ACL file.
    pub fn format_users(&self) -> Vec<Vec<u8>> {
        let format_line =
            |user: &Arc<AclUser>| [b"user", user.name(), &user.rules().format_rules()].join(&b' ');
        self.users_by_name.lock().values().map(format_line).collect()
    }

    fn revoke_user(&self, user: &AclUser) {
        user.replace_rules(UserRules::clone(&self.anonymous_user.rules()));
        user.is_removed.store(true, Relaxed);
    }

    fn create_rule_context(&self) -> RuleContext<'_> {
        RuleContext {
            catalog: &self.catalog,
            allows_all_channels: self.allows_all_channels_by_default.load(Relaxed),
        }
    }
}

fn create_default_rules(context: RuleContext) -> UserRules {
    let tokens = ["on", "nopass", "~*", "&*", "+@all"].map(str::as_bytes);
    UserRules::new(context).with_rules(&tokens, context).expect("the default rules are valid")
}

fn upsert_user(users: &mut BTreeMap<Vec<u8>, Arc<AclUser>>, name: &[u8], rules: UserRules) {
    match users.get(name) {
        Some(user) => user.replace_rules(rules),
        None => drop(users.insert(name.into(), AclUser::new(name, rules))),
    }
}
