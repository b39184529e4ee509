# `make rpm` builds this, and defines these four for the tree, the Slurm and the Python at hand.
%{!?moorage_version: %global moorage_version 0.1.0}
%{!?revision: %global revision 1}
%{!?moorage_python: %global moorage_python %(readlink -f "$(command -v python3.12 python3.11 python3 | head -1)")}
%{!?slurm_release: %global slurm_release %(n=$(echo SLURM_VERSION_NUMBER | cc -E -P -include slurm/spank.h - | tail -1); printf '%%d.%%02d' $((n >> 16)) $((n >> 8 & 255)))}

# The wheels' libraries are left as their makers built them, and provide nothing to others.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
# Or rpmbuild spends most of its time guessing the type of each file.
%global _use_internal_dependency_generator 0
%global _binary_payload w3.zstdio

Name:           moorage
Version:        %{moorage_version}
Release:        %{revision}.slurm%{slurm_release}%{?dist}
Summary:        Urgent Slurm jobs that throw no batch work away (for Slurm %{slurm_release})
License:        MIT
Source0:        moorage-%{version}.tar.gz
BuildRequires:  gcc
BuildRequires:  %{moorage_python}
AutoReqProv:    no
# Slurm is no dependency: sites build their own, and Moorage must never hold back its upgrade.
Requires:       %{moorage_python}
Requires:       libmunge.so.2()(64bit)
Requires:       libstdc++.so.6()(64bit)
Requires:       libz.so.1()(64bit)
Requires(preun): findutils

%description
Moorage starts urgent jobs on time. It picks the victims that lose least, lets
them checkpoint, hands their nodes over, and brings them back.

This package changes nothing in Slurm until `moorage install` is run.

%prep
%setup -q

%install
packaging/stage %{buildroot} %{moorage_python}
test -d %{buildroot}/usr/lib/moorage/venv/lib/moorage/slurm-%{slurm_release}

# Not post: the old package's files, its plugin among them, are still there then.
%posttrans
/usr/lib/moorage/after-upgrade

%preun
[ "$1" != 0 ] || /usr/lib/moorage/before-removal

%files
%license LICENSE
/usr/bin/moorage
/usr/lib/moorage
%doc /usr/share/doc/moorage
%doc /usr/share/man/man*/*
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
