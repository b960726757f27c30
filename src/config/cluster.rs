//! Derived values and cross-validation of the cluster settings.

use super::settings::Config;

impl Config {
    pub fn is_cluster(&self) -> bool {
        self.cluster || !self.cluster_etcd.is_empty()
    }

    /// Returns true if `tls-port` is the port announced to cluster clients.
    pub fn announces_tls(&self) -> bool {
        self.tls_port != 0 && (self.tls_cluster || self.port == 0)
    }

    pub(super) fn validate_cluster_settings(&self) -> Result<(), &'static str> {
        let uses_tls = self.tls_cluster
            || (self.http_port != 0 && self.http_tls && self.tls_port != 0)
            || self.cluster_etcd.iter().any(|url| url.starts_with("https:"));
        if self.cluster_etcd.is_empty() {
            let needs_etcd = self.cluster_replicas > 0;
            if needs_etcd { Err("cluster-replicas needs cluster-etcd") } else { Ok(()) }
        } else if self.cluster_etcd.iter().any(|url| url.contains('@')) {
            Err("set etcd's credentials with cluster-etcd-user and cluster-etcd-password, not in its URL")
        } else if self.port == 0 && self.tls_port == 0 {
            Err("a cluster node needs port or tls-port")
        } else if self.cluster_secret.is_none() && self.bind.iter().any(|address| !address.ip.is_loopback()) {
            Err("a cluster needs cluster-secret, the same on every node, unless it binds only to loopback")
        } else if self.dir.is_some() || self.restore.is_some() {
            Err(
                "a node must join its cluster empty, as a snapshot would restore stale values; remove dir and restore",
            )
        } else if self.origin.is_some() {
            Err("the page cache works on one node only; remove origin")
        } else if self.cluster_etcd_user.is_some() != self.cluster_etcd_password.is_some() {
            Err("cluster-etcd-user and cluster-etcd-password must be set together")
        } else if uses_tls && self.cluster_ca_file.is_none() {
            Err("TLS to etcd or between nodes needs cluster-ca-file")
        } else if self.tls_cluster && (self.tls_cert_file.is_none() || self.tls_key_file.is_none()) {
            Err("tls-cluster needs tls-cert-file and tls-key-file")
        } else {
            Ok(())
        }
    }
}
