# What the definitions do in %post. /mnt is bound for the build, so nothing in it stays in the image:
#   provision.sh, moorage-*.whl   always
#   settings.sh                   optional: mirrors, proxies, certificates and MOORAGE_PACKAGES
#   requirements.txt              optional: more for pip
# The trace would print a proxy's password.
set +x
set -e
umask 022
export DEBIAN_FRONTEND=noninteractive LC_ALL=C.UTF-8 MOORAGE_PACKAGES=
if [ -f /mnt/settings.sh ]; then . /mnt/settings.sh; fi

step() { echo "moorage-step: $*"; }

refuse() {
    echo "moorage-fault: $*"
    exit 1
}

# Under fakeroot there is no other user for apt to become.
quiet_apt() {
    apt-get -q -y -o APT::Sandbox::User=root -o Acquire::Languages=none \
        -o Dpkg::Use-Pty=0 -o Dpkg::Options::=--force-unsafe-io "$@"
}

add_packages() {
    if ! command -v apt-get >/dev/null; then
        step "the base has no apt, so it must bring its own $*"
        return
    fi
    step "installing $*"
    if [ -z "${lists_are_read-}" ]; then
        quiet_apt update --error-on=any
        lists_are_read=yes
    fi
    quiet_apt install --no-install-recommends "$@"
}

# The argument names Moorage's extras.
add_moorage() {
    for python in python3 python3.14 python3.13 python3.12 python3.11 ""; do
        [ -n "$python" ] || refuse "the base has no Python 3.11 or later; Debian 12 and Ubuntu 24.04 do"
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then break; fi
    done
    step "installing Moorage${1:+ with $1}"
    if [ -x /opt/moorage/bin/moorage ]; then
        # The base is an image of ours, and pip would keep other code that has the same version.
        /opt/moorage/bin/pip uninstall --yes --disable-pip-version-check moorage
    else
        "$python" -m venv /opt/moorage
    fi
    touch /opt/moorage/pyvenv.cfg
    set -- "$(echo /mnt/moorage-*.whl)${1:+[$1]}"
    if [ -f /mnt/requirements.txt ]; then set -- "$@" --requirement /mnt/requirements.txt; fi
    # pip owns nothing as another user, and fakeroot would slow its every look at a file.
    env -u LD_PRELOAD /opt/moorage/bin/pip install --no-cache-dir --no-compile --no-input \
        --disable-pip-version-check --progress-bar=off "$@"
    # The image is read-only, so what is not compiled now is compiled at every start. Packages hold
    # samples for other Pythons, which do not compile.
    step "compiling bytecode"
    find /opt/moorage/lib -name '*.py' -newer /opt/moorage/pyvenv.cfg ! -path '*/tests/*' \
        ! -path '*/testing/_internal/*' -print0 |
        env -u LD_PRELOAD xargs -0 -r -n 500 -P "$(nproc)" /opt/moorage/bin/python -m compileall \
            -qq --invalidation-mode unchecked-hash || true
}

tidy() {
    rm -rf /var/lib/apt/lists/* /var/cache/apt/*.bin /var/cache/apt/archives/*.deb /var/log/apt/*
    # Installing MUNGE makes a key, and whoever had the image would know it.
    rm -f /etc/munge/munge.key
    # A runtime without overlays binds only onto what exists.
    mkdir -p /host /etc/moorage /etc/slurm /var/lib/moorage /var/cache/moorage /var/lib/sss
    step "packing"
}
