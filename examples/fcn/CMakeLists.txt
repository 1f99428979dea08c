cmake_minimum_required(VERSION 3.20)
project(segment LANGUAGES CXX)

find_package(ingot REQUIRED)
add_executable(segment segment.cpp)
target_link_libraries(segment PRIVATE ingot::ingot)
