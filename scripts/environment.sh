# Sourced by the other scripts. `prepare EXTRA [REQUIREMENT...]` fills .venv once, and enters it.
set -eu
cd "$(dirname "$0")/.."
unset PYTHONDONTWRITEBYTECODE  # Without bytecode, every `import torch` takes several times as long.

prepare() {
    extra=$1
    shift
    [ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
    PATH="$PWD/.venv/bin:$PATH"
    recipe=$(cat pyproject.toml hatch_build.py src/stoker/_native/core/* | cksum)
    built=$(find src/stoker/_native -name 'libcore.*')
    [ -n "$built" ] && [ "$(cat ".venv/installed-$extra" 2>/dev/null)" = "$recipe" ] && return
    echo "Installing stoker-loader[$extra] into .venv; the first time, this takes a few minutes." >&2
    # pip follows the user's own settings for where torch comes from; uv is faster at the rest.
    python -m pip install --quiet --no-compile uv "$@"
    uv pip uninstall --quiet --python .venv/bin/python stoker  # Its earlier name, with the same files.
    uv pip install --quiet --python .venv/bin/python --reinstall-package stoker-loader --editable ".[$extra]" ||
        python -m pip install --quiet --no-compile --editable ".[$extra]"
    echo "$recipe" >".venv/installed-$extra"
}
