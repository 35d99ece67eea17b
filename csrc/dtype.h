// How a tensor's dtype crosses the C ABI: DTYPE_CODES in ssmkernels/backends/cpu.py.
#pragma once

#include <cstdint>

namespace ssm {

enum class DType : int64_t { kFloat32, kBFloat16, kFloat16 };

constexpr int64_t element_bytes(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

}  // namespace ssm
