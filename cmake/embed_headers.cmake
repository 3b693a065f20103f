# Run as a script: writes each header that NVRTC may need to OUTPUT, as {name, text} in C++.

file(GLOB_RECURSE kernel_headers RELATIVE "${FFI}" "${FFI}/kernels/*.h" "${FFI}/kernels/*.cuh")
file(GLOB stand_ins RELATIVE "${FFI}" "${FFI}/nvrtc/*")
set(entries "")
foreach(path IN LISTS kernel_headers stand_ins)
  file(READ "${FFI}/${path}" text)
  string(REGEX REPLACE "^nvrtc/" "" name "${path}")
  string(APPEND entries "{\"${name}\", R\"header(${text})header\"},\n")
endforeach()
file(WRITE "${OUTPUT}" "${entries}")
