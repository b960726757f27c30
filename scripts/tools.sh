# shellcheck shell=bash
# Functions that install test tools into .tools/ and add them to PATH. Source this file from the repository root.

TOOLS_DIRECTORY="$PWD/.tools"

# run_once NAME INPUT COMMAND...: runs COMMAND unless it already succeeded for the same INPUT text.
run_once() {
    local stamp_file="$TOOLS_DIRECTORY/$1.installed" input=$2
    shift 2
    if [[ -f $stamp_file && $(<"$stamp_file") == "$input" ]]; then
        return
    fi
    mkdir -p "$TOOLS_DIRECTORY"
    # Retry once, because package registries have transient failures.
    "$@" || { sleep 10 && "$@"; }
    echo "$input" >"$stamp_file"
}

install_python_tools() {
    run_once venv python3 python3 -m venv "$TOOLS_DIRECTORY/python"
    run_once python "$(<scripts/requirements.txt)" "$TOOLS_DIRECTORY/python/bin/pip" install --quiet -r scripts/requirements.txt
    PATH="$TOOLS_DIRECTORY/python/bin:$PATH"
}

install_node_clients() {
    local directory
    for directory in tests/compat/node examples; do
        [[ -d $directory/node_modules ]] || rm -f "$TOOLS_DIRECTORY/${directory##*/}.installed"
        run_once "${directory##*/}" "$(<"$directory/package.json")" npm install --prefix "$directory" --no-package-lock --no-audit --no-fund
    done
}

# Installs the references for the compatibility tests: the Redis version that Larder reports in INFO, on PATH, and the
# version that defines its newer commands, in NEWER_REDIS_DIRECTORY.
install_redis() {
    install_conda_package redis redis-server=7.4.7
    install_conda_package redis-8.8 redis-server=8.8.0
    PATH="$TOOLS_DIRECTORY/redis/bin:$PATH"
    export NEWER_REDIS_DIRECTORY="$TOOLS_DIRECTORY/redis-8.8/bin"
}

# install_conda_package NAME PACKAGE: installs PACKAGE from conda-forge into .tools/NAME.
install_conda_package() {
    run_once "$1" "$2" micromamba create --yes --quiet --prefix "$TOOLS_DIRECTORY/$1" --channel conda-forge "$2"
}

install_exporter() {
    run_once exporter prometheus-redis-exporter unpack_debian_package prometheus-redis-exporter
    PATH="$TOOLS_DIRECTORY/debian/usr/bin:$PATH"
}

install_http_tools() {
    run_once nginx nginx unpack_debian_package nginx
    run_once promtool prometheus unpack_debian_package prometheus
    PATH="$TOOLS_DIRECTORY/debian/usr/bin:$TOOLS_DIRECTORY/debian/usr/sbin:$PATH"
    # Chromium has too many dependencies to unpack, so it is installed system-wide if missing. This requires root.
    if ! command -v chromium >/dev/null; then
        apt-get -qq -o Acquire::Retries=3 update
        DEBIAN_FRONTEND=noninteractive apt-get -qq -o Acquire::Retries=3 install --no-install-recommends chromium
    fi
}

install_cluster_tools() {
    local package
    for package in etcd-server haproxy liblua5.3-0 libopentracing-c-wrapper0 libopentracing1; do
        run_once "$package" "$package" unpack_debian_package "$package"
    done
    PATH="$TOOLS_DIRECTORY/debian/usr/bin:$TOOLS_DIRECTORY/debian/usr/sbin:$PATH"
    HAPROXY_LIBRARIES="$TOOLS_DIRECTORY/debian/usr/lib/$(uname -m)-linux-gnu"
    export HAPROXY_LIBRARIES
}

# unpack_debian_package PACKAGE: extracts PACKAGE into .tools/debian. It uses private package lists and does not
# install the package, so it needs no root privileges and starts no service.
unpack_debian_package() {
    local options=(-qq -o "Dir::State::Lists=$TOOLS_DIRECTORY/apt/lists" -o "Dir::Cache=$TOOLS_DIRECTORY/apt" -o "APT::Sandbox::User=$(id -un)")
    mkdir -p "$TOOLS_DIRECTORY/apt/lists/partial" &&
        apt-get "${options[@]}" update &&
        (cd "$TOOLS_DIRECTORY/apt" && apt-get "${options[@]}" download "$1" && dpkg-deb --extract "$1"_*.deb "$TOOLS_DIRECTORY/debian")
}

# build_server PROFILE: builds Larder unless SERVER_BINARY is set, then exports SERVER_BINARY as an absolute path.
build_server() {
    if [[ -z ${SERVER_BINARY:-} ]]; then
        cargo build --profile "$1"
        SERVER_BINARY="${CARGO_TARGET_DIR:-target}/${1/dev/debug}/larder"
    fi
    SERVER_BINARY=$(realpath "$SERVER_BINARY")
    export SERVER_BINARY
}
