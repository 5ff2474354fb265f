# shellcheck shell=bash
# Sourced by the other scripts: `environment DIR EXTRAS` makes or updates a virtual environment.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

find_python() {
  for candidate in ${PYTHON:-python3 python3.11 python3.12 python3.13 python3.14 python}; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "epd-proxy needs Python 3.11 or later. Set PYTHON to its path." >&2
  return 1
}

environment() {
  local home=$root/$1 wanted python
  wanted="$root$2 $(cat "$root/pyproject.toml" "$root/requirements.lock" | cksum)"
  if [ "$(cat "$home/installed" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing into $home" >&2
    python=$(find_python)
    "$python" -m venv "$home"
    "$home/bin/python" -m pip install -qq --disable-pip-version-check \
      -c "$root/requirements.lock" -e "$root$2"
    echo "$wanted" >"$home/installed"
  fi
  PATH=$home/bin:$PATH
}
