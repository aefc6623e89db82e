# scripts/package defines package_version, package_files and script_directory.
Name: fleetcap-worker
Version: %{package_version}
Release: 1
Summary: Runs diagnostic captures on this host, and always undoes them
License: MIT
AutoReqProv: no

%description
The worker of fleetcap, which takes traces, profiles and dumps on many servers
at once, and never leaves their application monitoring off.

%install
cp -a %{package_files}/. %{buildroot}

# The scripts are those of the Debian package, and take dpkg's arguments.
%post
set -- configure
%include %{script_directory}/postinst

%preun
[ "$1" = 0 ] || exit 0
set -- remove
%include %{script_directory}/prerm

%files
/usr/bin/fleetcap-worker
%dir /etc/fleetcap
%config(noreplace) /etc/fleetcap/worker.toml
%doc /usr/share/doc/fleetcap-worker
%doc /usr/share/man/man1/*
