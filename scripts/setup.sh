# Sourced by the other scripts: installs what is missing on a Debian or Ubuntu machine.
# Apart from Debian's packages, everything goes into .venv and .tools in this checkout.
# shellcheck shell=bash

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# The tests start thousands of interpreters, and each would compile all that it imports.
unset PYTHONDONTWRITEBYTECODE

say() { echo "==> $*" >&2; }
die() { echo "$0: $*" >&2; exit 1; }

as_root() {
    if ((EUID == 0)); then
        "$@"
    else
        command -v sudo >/dev/null || die "needs root or sudo to run: $*"
        sudo "$@"
    fi
}

apt_update() {
    [[ ${apt_is_updated-} ]] || as_root apt-get update -qq
    apt_is_updated=yes
}

apt_install() {
    local package missing=()
    command -v apt-get >/dev/null || { say "no apt-get here; assuming you have: $*"; return; }
    for package; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "installing ${missing[*]}"
    apt_update
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --no-install-recommends "${missing[@]}"
}

# Each directory under .tools records what was asked for, so that a changed or interrupted install
# is done again.
is_installed() { [[ $(cat ".tools/$1/.installed" 2>/dev/null) == "${*:2}" ]]; }
mark_installed() { echo "${*:2}" >".tools/$1/.installed"; }

python=python$(<.python-version)
uv=$PWD/.tools/uv/bin/uv

install_uv() {
    local wanted=uv==0.14.1
    is_installed uv $wanted && return
    command -v "$python" >/dev/null || die "needs $python on PATH"
    "$python" -m venv --clear .tools/uv
    .tools/uv/bin/pip install --quiet $wanted
    mark_installed uv $wanted
}

# pip_install NAME REQUIREMENT...: a virtual environment in .tools/NAME.
pip_install() {
    is_installed "$@" && return
    say "installing ${*:2} into .tools/$1"
    "$uv" venv --quiet --clear --no-project --python "$python" ".tools/$1"
    "$uv" pip install --quiet --no-config --python ".tools/$1" "${@:2}"
    mark_installed "$@"
}

conda_client() { command -v micromamba || command -v mamba || command -v conda; }

# conda_install NAME PACKAGE...: conda-forge's programs in .tools/NAME/bin.
conda_install() {
    local verb=create
    is_installed "$@" && return
    say "installing ${*:2} into .tools/$1"
    [[ -d .tools/$1/conda-meta ]] && verb=install
    "$(conda_client)" "$verb" --yes --quiet --prefix "$PWD/.tools/$1" \
        --override-channels --channel conda-forge "${@:2}"
    mark_installed "$@"
}

# install_project [UV SYNC FLAG...]: modelcache and its locked dependencies in .venv.
install_project() {
    apt_install ca-certificates fuse3
    install_uv
    # By its real path, since tests run it as other users, who cannot follow a link in our home.
    local real_path='import os, sys; print(os.path.realpath(sys.executable))'
    "$uv" sync --quiet --locked --inexact --python "$("$python" -c "$real_path")" "$@"
}

# Release 0.1 in .tools/released, on the distribution's Python, as the nodes that run it have it.
install_release() {
    local commit=07b545a
    is_installed released $commit && return
    say "installing release 0.1 into .tools/released"
    # Its pyfuse3 has no wheel.
    apt_install gcc libc6-dev libfuse3-dev pkg-config python3-dev
    rm -rf .tools/released
    git archive --prefix=.tools/released/ $commit | tar -x
    "$uv" sync --quiet --frozen --no-dev --directory .tools/released --python /usr/bin/python3
    mark_installed released $commit
}

torch=torch==2.16.0

# Apart from .venv, so that modelcache is tested without torch and the loaders without modelcache.
install_loaders() {
    pip_install models $torch transformers==5.27.1 sentence-transformers==6.4.0 \
        huggingface-hub==2.10.0 datasets==5.3.0 diffusers==0.44.0 gguf==0.19.0 pillow==13.1.0 blake3
    # ONNX Runtime has no build for Python 3.15 yet.
    python=python3.14 pip_install onnx onnxruntime==1.32.0
}
