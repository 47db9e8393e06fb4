cmake_minimum_required(VERSION 3.18...3.31)
project(cross_check CXX)

add_executable(cross_check cross_check.cpp)
include(../../shard_worker/kernels/kernels.cmake)
add_kernels(cross_check)
