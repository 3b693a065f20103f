# Finds nanobind, XLA's headers and nvcc among the packages of the Python that we build for.

# Sets `result` to the folders of an installed package, without importing it. Empty if it is absent.
function(find_python_package name result)
  set(script [[
import importlib.util, sys
if spec := importlib.util.find_spec(sys.argv[1]):
    print(*spec.submodule_search_locations, sep=";", end="")
]])
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "${script}" ${name}
                  OUTPUT_VARIABLE folders COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${folders}" PARENT_SCOPE)
endfunction()

find_python_package(nanobind nanobind_package)
find_package(nanobind CONFIG REQUIRED HINTS "${nanobind_package}/cmake")

set(XLA_INCLUDE_DIR "" CACHE PATH "A jaxlib's include folder (default: the installed jaxlib's)")
if(NOT XLA_INCLUDE_DIR)
  find_python_package(jaxlib jaxlib_package)
  set(XLA_INCLUDE_DIR "${jaxlib_package}/include")
endif()

# The version is read beside the headers, which need not be those of the installed jaxlib.
set(jaxlib_version_file "${XLA_INCLUDE_DIR}/../version.py")
if(NOT EXISTS "${XLA_INCLUDE_DIR}/xla/ffi/api/ffi.h" OR NOT EXISTS "${jaxlib_version_file}")
  message(FATAL_ERROR "XLA_INCLUDE_DIR is \"${XLA_INCLUDE_DIR}\", which is not the include folder "
                      "of a jaxlib. Install jaxlib, or set it to <site-packages>/jaxlib/include.")
endif()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${jaxlib_version_file}")
file(STRINGS "${jaxlib_version_file}" version_line REGEX "^_version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" JAXLIB_VERSION "${version_line}")
if(NOT JAXLIB_VERSION)
  message(FATAL_ERROR "Found no version number in ${jaxlib_version_file}.")
endif()

# A compiler that the user names comes first, then the toolkit's wheels, then nvcc on PATH.
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_python_package(nvidia nvidia_packages)
  find_program(packaged_nvcc nvcc PATHS ${nvidia_packages} PATH_SUFFIXES cu13/bin
               NO_DEFAULT_PATH NO_CACHE)
  if(packaged_nvcc)
    set(CMAKE_CUDA_COMPILER "${packaged_nvcc}" CACHE FILEPATH "CUDA compiler" FORCE)
  endif()
endif()

# The wheels keep their libraries in lib, and nvcc looks in lib64.
cmake_path(SET toolkit_libraries NORMALIZE "${CMAKE_CUDA_COMPILER}/../../lib")
if(EXISTS "${toolkit_libraries}/libcudart_static.a")
  set(CMAKE_CUDA_FLAGS_INIT "-L\"${toolkit_libraries}\"")
  # CMake would pass the folder on to the linker by itself, but cuts it at a space.
  link_directories("${toolkit_libraries}")
endif()
