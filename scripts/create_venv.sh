#!/bin/sh
# Usage: create_venv.sh [PYTHON]
# Creates .venv with the interpreter PYTHON, or by default with the version in .python-version.
# Keeps an existing .venv if it works and has that version, and replaces it otherwise.
set -eu

get_version() {
    "$@" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null
}

exit_with_error() {
    echo "$*" >&2
    exit 1
}

# Runs every candidate on PATH, because a pyenv shim can exist and fail, and Debian's Python cannot
# create an environment without its venv package (ensurepip).
find_interpreter() (
    IFS=:
    for name in "python$version" python3 python; do
        for directory in $PATH; do
            candidate=$directory/$name
            if [ "$(cd "$directory" 2>/dev/null && pwd -P)" != "$(pwd -P)/.venv/bin" ] &&
                [ "$(get_version "$candidate")" = "$version" ] &&
                "$candidate" -c 'import ensurepip' 2>/dev/null; then
                echo "$candidate"
                return
            fi
        done
    done
)

remove_venv() {
    if [ -e .venv ]; then
        echo "Replacing .venv, which is not a working Python $version environment."
    fi
    rm -rf .venv
}

default_version=$(cat .python-version)
version=$default_version
if [ $# -gt 0 ]; then
    version=$(get_version "$@") ||
        exit_with_error "PYTHON=$* does not run. Omit PYTHON to use Python $default_version."
    minimum_version=$(sed -n 's/^requires-python = ">=\(.*\)"/\1/p' pyproject.toml)
    if [ "${version#*.}" -lt "${minimum_version#*.}" ] ||
        [ "${version#*.}" -gt "${default_version#*.}" ]; then
        exit_with_error "PYTHON=$* is Python $version, expected $minimum_version to" \
            "$default_version. Omit PYTHON to use Python $default_version."
    fi
fi

# The pip script also fails after the checkout has moved, since its shebang is an absolute path.
if [ "$(get_version .venv/bin/python)" = "$version" ] && .venv/bin/pip --version >/dev/null 2>&1; then
    exit 0
fi

if [ $# -eq 0 ] && interpreter=$(find_interpreter) && [ -n "$interpreter" ]; then
    set -- "$interpreter"
fi
if [ $# -gt 0 ]; then
    remove_venv
    "$@" -m venv .venv
elif uv --version >/dev/null 2>&1; then
    # Downloads the interpreter first, so that a failed download leaves .venv intact.
    uv run --no-project --isolated --python "$version" python -c ''
    remove_venv
    uv venv --seed --python "$version" .venv
else
    exit_with_error "ocd needs Python $version, and PATH has neither a working python$version" \
        "with its venv module nor uv. Install Python $version, or install uv (pipx install uv)," \
        "which downloads it. For an interpreter outside PATH, add PYTHON=/path/to/python$version."
fi
