#pragma once

#include <cstdint>

// The driver fills it in, and only the TMA reads it.
struct alignas(128) CUtensorMap {
  uint64_t opaque[16];
};
