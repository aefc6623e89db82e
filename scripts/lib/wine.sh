# Prepares Wine for programs that Rust has built. It runs from the repository's root.
# shellcheck shell=bash

# create_wine_prefix DIRECTORY: also exports the variables that make Wine use it.
create_wine_prefix() {
  export WINEPREFIX=$1 WINEDEBUG=-all WINEDLLOVERRIDES='mscoree=;mshtml='
  local library="$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll"
  if [[ ! -e $library ]]; then
    wine wineboot --init
    wineserver --wait
  fi
  x86_64-w64-mingw32-gcc -shared tests/windows/stand_ins/random.c -o "$library"
}
