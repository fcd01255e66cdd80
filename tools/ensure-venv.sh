#!/bin/sh
# Usage: ensure-venv.sh DIRECTORY [VERSION...]
#
# Ensure a working virtual environment in DIRECTORY, on one of the Python VERSIONs (best first).
# An environment that is broken, moved or on another version is replaced. If $PYTHON is set, it is
# the only interpreter tried.
set -eu

directory=$1
shift
# Keep in sync with requires-python in pyproject.toml.
versions=${*:-3.14 3.13 3.12 3.11}

# Print the base interpreter behind $1, or fail unless it runs and the libraries have wheels for it.
probe_interpreter() {
  # shellcheck disable=SC2086
  "$1" -I -c '
import ensurepip, sys, sysconfig, venv
assert "%d.%d" % sys.version_info[:2] in sys.argv[1:]
assert sys.implementation.name == "cpython" and sys.maxsize > 2**32
assert not sysconfig.get_config_var("Py_GIL_DISABLED")
print(sys._base_executable)' $versions < /dev/null 2> /dev/null
}

# Every directory is listed, as a pyenv shim exists even for a version that it refuses to run.
list_candidates() {
  if [ -n "${PYTHON:-}" ]; then
    printf '%s\n' "$PYTHON"
    return
  fi
  for suffix in $versions 3 ''; do
    printf '%s\n' "$PATH" | tr : '\n' | sed "s|\$|/python$suffix|"
    printf '%s\n' "${PYENV_ROOT:-${HOME:-}/.pyenv}"/versions/*/bin/"python$suffix"
  done
}

find_interpreter() {
  list_candidates | while IFS= read -r candidate; do
    if probe_interpreter "$candidate"; then break; fi
  done
}

# The scripts of an environment hold the absolute path at which it was created.
is_relocated() {
  original_directory=$(sed -n 's/^command = .* -m venv\( --[^ ]*\)* //p' "$directory/pyvenv.cfg")
  [ -n "$original_directory" ] && ! [ "$original_directory" -ef "$directory" ]
}

if [ -f "$directory/pyvenv.cfg" ] && probe_interpreter "$directory/bin/python" > /dev/null &&
  ! is_relocated; then
  # uv, or an interrupted `venv`, leaves an environment without pip.
  "$directory/bin/python" -I -c 'import pip' 2> /dev/null ||
    "$directory/bin/python" -I -m ensurepip > /dev/null
  exit
fi

interpreter=$(find_interpreter)
if [ -z "$interpreter" ]; then
  echo "Error: ${PYTHON:+PYTHON=$PYTHON: }found no 64-bit Python with the venv module in versions" \
    "$versions. Install Python ${versions%% *} (on Debian, with python3-venv) and retry." >&2
  exit 1
fi
[ ! -e "$directory" ] || echo "Replacing $directory: it is broken, moved or on another Python."
"$interpreter" -I -m venv --clear "$directory"
