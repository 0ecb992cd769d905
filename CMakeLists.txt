cmake_minimum_required(VERSION 3.18...3.31)
project(neuraltypes LANGUAGES CXX)

option(NEURALTYPES_WERROR "Treat compiler warnings as errors" OFF)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# As one unit, the sources build four times as fast, and a call is inlined without link-time optimisation.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

# torch is neither included nor linked: torch_internals/tensor_fields.py finds what the core needs at import.
file(GLOB sources CONFIGURE_DEPENDS csrc/*.cpp)
pybind11_add_module(_native ${sources})
target_compile_features(_native PRIVATE cxx_std_17)

if(MSVC)
  target_compile_options(_native PRIVATE /permissive- /wd5030)  # Standard C++, and no warning for gnu:: attributes.
else()
  target_compile_options(_native PRIVATE -Wall -Wextra -Wshadow $<$<PLATFORM_ID:Linux>:-fno-plt>)
endif()
set_target_properties(_native PROPERTIES COMPILE_WARNING_AS_ERROR ${NEURALTYPES_WERROR})

install(TARGETS _native DESTINATION neuraltypes)
