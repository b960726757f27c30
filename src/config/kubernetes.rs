//! Recognizes the variables that the kubelet sets in a pod for each Service. Those of a Service named `larder`
//! or `larder-*` start with `LARDER_`, and some have the name of a setting.

const PROTOCOLS: [&str; 3] = ["tcp", "udp", "sctp"];

/// Returns true for `S_SERVICE_HOST`, `S_SERVICE_PORT[_NAME]`, `S_PORT=tcp://IP:PORT` and
/// `S_PORT_6379_TCP[_PROTO|_PORT|_ADDR]`, where `S` is the name of any Service.
pub(super) fn is_service_variable(name: &str, value: &str) -> bool {
    let is_protocol = |text: &str| PROTOCOLS.iter().any(|protocol| protocol.eq_ignore_ascii_case(text));
    let parts: Vec<_> = name.split('_').collect();
    (name.ends_with("_PORT") && value.split_once("://").is_some_and(|(scheme, _)| is_protocol(scheme)))
        || parts.array_windows().any(|pair| matches!(pair, ["SERVICE", "HOST" | "PORT"]))
        || parts.array_windows().any(|&[label, port, protocol]| {
            label == "PORT" && port.parse::<u16>().is_ok() && is_protocol(protocol)
        })
}
