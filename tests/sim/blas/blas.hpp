#pragma once

#include <array>
#include <cstdint>

#include "../sim.hpp"

/// A stand-in for cuBLAS's product. A handle is its stream, and alpha points to the values that the
/// product expects in A and B, and the one that it writes. Beta is its workspace, if any.
extern "C" [[gnu::visibility("default")]] int cublasSgemm_v2(
    millpond::cu::Stream handle, int transposes_a, int transposes_b, int m, int n, int k,
    const std::array<std::uint64_t, 3>* values, std::uint64_t a, int pitch_of_a, std::uint64_t b,
    int pitch_of_b, std::uint64_t workspace, std::uint64_t c, int pitch_of_c);
