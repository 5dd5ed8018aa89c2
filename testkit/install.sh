# shellcheck shell=bash
# Sourced from the top of the checkout. Installs the programs that tests start, if they are missing,
# and sets up the environment for tests.

has() { command -v "$1" >/dev/null; }

# Arguments: the package's names in apt and in Homebrew. Fails if there is neither.
install_package() {
    local sudo=()
    [ "$(id -u)" = 0 ] || sudo=(sudo)
    if has apt-get; then
        echo "$1 is missing: installing it with apt"
        "${sudo[@]}" apt-get update -qq || exit
        "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y "$1" || exit
    elif has brew; then
        echo "$1 is missing: installing it with Homebrew"
        brew install "$2" || exit
    else
        return 1
    fi
}

install_redis() {
    install_package redis-server redis && return
    if has micromamba; then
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

# Where Debian puts twemproxy.
export PATH="$PATH:/usr/sbin:/sbin"
[ -n "${TWEMPROXY:-}" ] || has nutcracker || install_package nutcracker nutcracker ||
    echo "twemproxy is missing, so its tests will fail: install it, or set TWEMPROXY to its path" >&2

# One test on Linux gives a host name two addresses.
[ "$(uname)" != Linux ] || [ -z "$(env LD_PRELOAD=libnss_wrapper.so true 2>&1)" ] ||
    { has apt-get && install_package libnss-wrapper; } ||
    echo "nss_wrapper is missing, so one test will fail: install it" >&2

# Two others set a process's clock.
has faketime || install_package faketime libfaketime ||
    echo "faketime is missing, so two tests will fail: install it" >&2

# Another, on Linux, needs a terminal.
[ "$(uname)" != Linux ] || has script || { has apt-get && install_package bsdutils; } ||
    echo "script is missing, so one test will fail: install util-linux" >&2

# The command's tests look at other processes.
has pkill || { has apt-get && install_package procps; } ||
    echo "ps and pkill are missing, so some tests will fail: install procps" >&2

# The fence's tests need both databases. Debian keeps PostgreSQL's server programs off the path.
find_postgres() {
    for folder in /usr/lib/postgresql/*/bin; do PATH="$PATH:$folder"; done
    has initdb
}
find_postgres || { install_package postgresql postgresql && find_postgres; } ||
    echo "PostgreSQL is missing, so its tests will fail: install it, and put initdb on the path" >&2
[ -n "${MYSQL_SERVER:-}" ] || has mariadb-install-db || install_package mariadb-server mariadb ||
    echo "MariaDB is missing, so its tests will fail: install it, or set MYSQL_SERVER to a mysqld" >&2

# Most tests wait on servers and timers, so more threads than cores is faster.
export RUST_TEST_THREADS="${RUST_TEST_THREADS:-16}"
