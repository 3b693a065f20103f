cmake_minimum_required(VERSION 3.25...4.0)
project(jax_fused LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module
                                             ${SKBUILD_SABI_COMPONENT})

include(cmake/architectures.cmake)
include(cmake/dependencies.cmake)
enable_language(CUDA)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# The module must import on a machine with no CUDA library.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

add_library(options INTERFACE)
target_include_directories(options INTERFACE ffi)
target_include_directories(options SYSTEM INTERFACE ${XLA_INCLUDE_DIR}
                                                    ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(
  options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>"
                    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS ffi/*.cc ffi/*.cu)
file(GLOB hopper_sources ffi/kernels/attention/hopper/*.cu)
list(REMOVE_ITEM sources ${hopper_sources})
nanobind_add_module(_ffi STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(_ffi PRIVATE options)

# Making PTX takes most of a kernel's time to compile, and one serves both kinds of Blackwell.
# The kernels named below have no code of their own for those, and don't spill with sm_90's PTX.
if("100-real" IN_LIST CMAKE_CUDA_ARCHITECTURES AND "120-real" IN_LIST CMAKE_CUDA_ARCHITECTURES
   AND CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)(80|90)-")
  set(others ${CMAKE_CUDA_ARCHITECTURES})
  list(REMOVE_ITEM others 100-real 120-real)
  set_property(TARGET _ffi PROPERTY CUDA_ARCHITECTURES ${others})
  list(FILTER sources INCLUDE REGEX "\\.cu$")
  foreach(source IN LISTS sources)
    set(ptx compute_100)
    if(source MATCHES "/attention/portable/(forward|tangent|serving|decode)\\.cu$")
      set(ptx compute_90)
    endif()
    set_property(SOURCE ${source} APPEND PROPERTY COMPILE_OPTIONS
                 --generate-code=arch=${ptx},code=sm_100 --generate-code=arch=${ptx},code=sm_120)
  endforeach()
endif()

# The module carries the kernels' headers, with which NVRTC compiles users' rules.
file(GLOB_RECURSE headers CONFIGURE_DEPENDS ffi/kernels/*.h ffi/kernels/*.cuh ffi/nvrtc/*)
set(embedded "${CMAKE_CURRENT_BINARY_DIR}/generated/kernel_headers.inc")
add_custom_command(
  OUTPUT "${embedded}"
  COMMAND "${CMAKE_COMMAND}" "-DFFI=${CMAKE_CURRENT_SOURCE_DIR}/ffi" "-DOUTPUT=${embedded}" -P
          "${CMAKE_CURRENT_SOURCE_DIR}/cmake/embed_headers.cmake"
  DEPENDS ${headers} cmake/embed_headers.cmake
  VERBATIM)
# As a source of the module, this would make all its other sources wait for the Hopper kernels.
add_custom_target(kernel_headers DEPENDS "${embedded}")
add_dependencies(_ffi kernel_headers)
set_property(SOURCE ffi/rule_support.cc APPEND PROPERTY INCLUDE_DIRECTORIES
                                                        "${CMAKE_CURRENT_BINARY_DIR}/generated")

# wgmma exists only as machine code for sm_90a, which no other card runs.
if(CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)90a?-")
  add_library(hopper OBJECT ${hopper_sources})
  set_property(TARGET hopper PROPERTY CUDA_ARCHITECTURES 90a-real)
  target_link_libraries(hopper PRIVATE options)
  target_link_libraries(_ffi PRIVATE hopper)
  set_property(SOURCE ffi/handlers/attention.cc ffi/handlers/grids.cc ffi/handlers/lists.cc
                      ffi/handlers/quantized.cc ffi/migrations/attention.cc
               APPEND PROPERTY COMPILE_DEFINITIONS JAX_FUSED_HOPPER)
endif()

# Keeps our copy of the CUDA runtime apart from the one that JAX loads.
target_link_options(_ffi PRIVATE LINKER:--exclude-libs,ALL)

list(JOIN CMAKE_CUDA_ARCHITECTURES "," architectures)
set_property(
  SOURCE ffi/module.cc APPEND
  PROPERTY COMPILE_DEFINITIONS JAX_FUSED_ARCHITECTURES="${architectures}"
           JAX_FUSED_JAXLIB_VERSION="${JAXLIB_VERSION}")
message(STATUS "jax_fused: ${architectures}, against the headers of jaxlib ${JAXLIB_VERSION}")

install(TARGETS _ffi LIBRARY DESTINATION jax_fused)
