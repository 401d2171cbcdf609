# The files come ready-made, so there is nothing to build, strip or scan.
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w@GZIP_LEVEL@.gzdio
%global _binary_filedigest_algorithm 8
%global _buildhost localhost
%global use_source_date_epoch_as_buildtime 1
%global clamp_mtime_to_source_date_epoch 1

Name: gpukit
Version: @VERSION@
Release: 1
Summary: Gives NVIDIA GPUs to containers
License: Apache-2.0 AND LGPL-2.1-or-later
AutoReqProv: no
Requires: glibc >= @GLIBC@, libgcc
Obsoletes: @REPLACED@
Provides: @PROVIDED@

%description
Takes the place of the NVIDIA Container Toolkit, under the same command names
and with the same config. It is not NVIDIA's product.

%pre
@FUNCTIONS@
pre "$@"

%posttrans
@FUNCTIONS@
posttrans

%triggerprein -- nvidia-container-toolkit-base, nvidia-container-toolkit, nvidia-docker2
@FUNCTIONS@
save_kept_files

%preun
@FUNCTIONS@
preun "$@"

%postun
@FUNCTIONS@
postun "$@"

%files
%defattr(-,root,root,-)
@FILES@
