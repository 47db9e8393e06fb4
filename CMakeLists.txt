# Builds the CPU kernels where it can. Without them the package still installs,
# and workers fall back on the reference back end.
cmake_minimum_required(VERSION 3.18...3.31)
project(shardmesh NONE)

macro(skip_kernels reason)
  message(WARNING "Installing Shardmesh without its CPU kernels: ${reason}.")
  return()
endmacro()

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  skip_kernels("they need Linux")
endif()
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  skip_kernels("no C++ compiler was found")
endif()
enable_language(CXX)
if(CMAKE_CXX_COMPILER_VERSION VERSION_LESS 10)
  skip_kernels("the C++ compiler is too old for C++20")
endif()
find_package(Python COMPONENTS Interpreter Development.Module)
if(NOT Python_Development.Module_FOUND)
  skip_kernels("Python's headers were not found")
endif()
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(source shard_worker/kernels)

nanobind_add_module(_kernels NOMINSIZE
  ${source}/host/module.cpp ${source}/host/thread_pool.cpp ${source}/host/exchange.cpp)
target_link_libraries(_kernels PRIVATE Threads::Threads)

function(add_kernel_set name lanes registers)
  string(TOUPPER ${name} upper)
  add_library(${name} OBJECT ${source}/isa/kernel_set.cpp)
  target_compile_definitions(${name} PRIVATE
    SHARDMESH_${upper} SHARDMESH_ISA=${name} SHARDMESH_LANES=${lanes} SHARDMESH_REGISTERS=${registers})
  # Contraction could differ between tile shapes, and a row's result would depend on its batch.
  target_compile_options(${name} PRIVATE -O3 -ffp-contract=off -fno-math-errno -Wall ${ARGN})
  target_link_libraries(_kernels PRIVATE ${name})
endfunction()

add_kernel_set(baseline 4 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernel_set(avx2 8 16 -mavx2 -mfma -mf16c)
  add_kernel_set(avx512 16 32 -mavx512f -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernel_set(neon 4 32)
endif()

install(TARGETS _kernels LIBRARY DESTINATION shardmesh_worker)
