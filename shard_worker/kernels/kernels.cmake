# add_kernels(TARGET) gives a target the thread pool, and the kernels for each instruction set.
find_package(Threads REQUIRED)
set(kernels_folder ${CMAKE_CURRENT_LIST_DIR})

function(add_kernel_set target name lanes registers)
  string(TOUPPER ${name} upper)
  add_library(${name} OBJECT ${kernels_folder}/isa/kernel_set.cpp)
  set_target_properties(${name} PROPERTIES CXX_STANDARD 20 POSITION_INDEPENDENT_CODE ON)
  target_compile_definitions(${name} PRIVATE
    SHARDMESH_${upper} SHARDMESH_ISA=${name} SHARDMESH_LANES=${lanes} SHARDMESH_REGISTERS=${registers})
  # Contraction could differ between tile shapes, and a row's result would depend on its batch.
  target_compile_options(${name} PRIVATE -ffp-contract=off -fno-math-errno -Wall ${ARGN})
  target_link_libraries(${target} PRIVATE ${name})
endfunction()

function(add_kernels target)
  set_target_properties(${target} PROPERTIES CXX_STANDARD 20)
  target_sources(${target} PRIVATE ${kernels_folder}/host/thread_pool.cpp)
  target_include_directories(${target} PRIVATE ${kernels_folder})
  target_link_libraries(${target} PRIVATE Threads::Threads)
  add_kernel_set(${target} baseline 4 16)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    add_kernel_set(${target} avx2 8 16 -mavx2 -mfma -mf16c)
    add_kernel_set(${target} avx512 16 32 -mavx512f -mavx512bw -mfma -mf16c)
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    add_kernel_set(${target} neon 4 32)
  endif()
endfunction()
