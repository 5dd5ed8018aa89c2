# shellcheck shell=bash
# Sourced after install.sh. Makes and activates a virtual environment in target/, with the tools that
# the Python package's tests need. PYTHON picks the interpreter.

PYTHON="${PYTHON:-python3}"
"$PYTHON" -c 'import ensurepip' 2>/dev/null || install_package python3-venv python || {
    echo "Python 3.10 or later is missing: install it, or set PYTHON to its path" >&2
    exit 1
}
has openssl || install_package openssl openssl ||
    echo "openssl is missing, so one test will fail: install it" >&2

VIRTUAL_ENV="$PWD/target/python/$("$PYTHON" -c 'import platform; print(platform.python_version())')"
export VIRTUAL_ENV TEST_PYTHON="$VIRTUAL_ENV/bin/python"
if ! [ -x "$TEST_PYTHON" ] || ! cmp -s {batchlock-python/tests,"$VIRTUAL_ENV"}/requirements.txt; then
    "$PYTHON" -m venv --clear "$VIRTUAL_ENV"
    "$TEST_PYTHON" -m pip install --quiet --disable-pip-version-check \
        -r batchlock-python/tests/requirements.txt
    cp batchlock-python/tests/requirements.txt "$VIRTUAL_ENV"
fi
export PATH="$VIRTUAL_ENV/bin:$PATH"

# Builds the native module. Arguments go to maturin.
install_python_package() {
    maturin develop --quiet --manifest-path batchlock-python/Cargo.toml --target-dir "$PWD/target" "$@"
}
