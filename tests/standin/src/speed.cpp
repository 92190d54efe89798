// How long a kernel takes on a GPU with a speed of its own.
#include <algorithm>
#include <set>

#include "mlx/fast_primitives.h"
#include "standin.h"

using namespace mlx::core;

namespace {

double bytes_of(const array& a) {
  return double(std::min(a.size(), a.data_size())) * a.itemsize();
}

// Forward multiplies twice: queries by keys, and scores by values. Its gradient does five times.
double attention_flops(const array& output, int products, bool causal) {
  auto &q = output.inputs()[0], &k = output.inputs()[1];
  return 2.0 * products * q.size() * k.shape(2) / (causal ? 2 : 1);
}

double flops_of(const std::string& name, const array& output) {
  static const std::set<std::string> products = {
      "Matmul", "AddMM", "GatherMM", "SegmentedMM", "BlockMaskedMM", "QuantizedMatmul", "GatherQMM"};
  auto& in = output.inputs();
  if (name == "SegmentedMM") return 2.0 * in[0].size() * output.shape(-1);
  if (products.count(name)) return 2.0 * output.size() * in[0].shape(-1);
  if (name == "Convolution") return 2.0 * output.size() * in[1].size() / in[1].shape(0);
  if (name == "ScaledDotProductAttention") {
    auto& attention = static_cast<fast::ScaledDotProductAttention&>(output.primitive());
    return attention_flops(output, 2, attention.do_causal_);
  }
  if (name == "ScaledDotProductAttentionVJP") {
    auto& gradient = static_cast<fast::ScaledDotProductAttentionVJP&>(output.primitive());
    return attention_flops(output, 5, gradient.do_causal_);
  }
  return 0;
}

double bytes_moved(const std::string& name, const array& output) {
  // A lookup reads only what it writes.
  if (name == "Gather" || name == "GatherAxis") return 2 * bytes_of(output);
  double bytes = 0;
  bool scatters = name == "SliceUpdate" || name.starts_with("Scatter");
  if (scatters && output.inputs()[0].data_shared_ptr() == output.data_shared_ptr()) {
    return 3 * bytes_of(output.inputs().back());  // In place, it touches only what it updates.
  }
  for (auto& a : output.inputs()) bytes += bytes_of(a);
  for (auto& a : output.outputs()) bytes += bytes_of(a);
  return bytes;
}

}  // namespace

double standin::seconds_for(const array& output, int kernels) {
  static const double flops_a_second = setting("MLX_STANDIN_TFLOPS", 0) * 1e12;
  static const double bytes_a_second = setting("MLX_STANDIN_BANDWIDTH", 400e9);
  static const double seconds_a_kernel = setting("MLX_STANDIN_KERNEL_SECONDS", 4e-6);
  if (!flops_a_second) return 0;
  std::string name = output.primitive().name();
  return kernels * seconds_a_kernel + std::max(
      flops_of(name, output) / flops_a_second, bytes_moved(name, output) / bytes_a_second);
}
