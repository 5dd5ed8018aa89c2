# shellcheck shell=bash
# Sourced from the top of the checkout. Installs redis-server if it is missing, and sets up the
# environment for tests.

has() { command -v "$1" >/dev/null; }

install_redis() {
    local sudo=()
    [ "$(id -u)" = 0 ] || sudo=(sudo)
    if has apt-get; then
        echo "redis-server is missing: installing it with apt"
        "${sudo[@]}" apt-get update -qq
        "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y redis-server
    elif has brew; then
        echo "redis-server is missing: installing it with Homebrew"
        brew install redis
    elif has micromamba; then
        local folder="$PWD/target/servers/redis-server"
        echo "redis-server is missing: using conda-forge's, in $folder"
        [ -d "$folder" ] || micromamba create -q -y -p "$folder" -c conda-forge redis-server
        export REDIS_SERVER="$folder/bin/redis-server"
    else
        echo "redis-server is missing: install it, or set REDIS_SERVER to its path" >&2
        exit 1
    fi
}

[ -n "${REDIS_SERVER:-}" ] || has redis-server || install_redis
"${REDIS_SERVER:-redis-server}" --version

# Most tests wait on servers and timers, so more threads than cores is faster.
export RUST_TEST_THREADS="${RUST_TEST_THREADS:-8}"
