// Kernels for test_ffi.py.
#include <cmath>
#include <cstdint>
#include <string>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;
using FloatResult = ffi::ResultBuffer<ffi::F32>;

extern "C" {
int64_t calls = 0;
}

// Divides each row by its root mean square. Any leading axes are a batch.
ffi::Error Normalize(float eps, Floats x, FloatResult y) {
  ++calls;
  if (x.dimensions().size() == 0) return ffi::Error::InvalidArgument("normalize needs an axis");
  size_t width = x.dimensions().back();
  for (size_t row = 0; row < x.element_count(); row += width) {
    float total = 0;
    for (size_t i = row; i < row + width; ++i) total += x.typed_data()[i] * x.typed_data()[i];
    for (size_t i = row; i < row + width; ++i) y->typed_data()[i] = x.typed_data()[i] / std::sqrt(total / width + eps);
  }
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(normalize, Normalize, ffi::Ffi::Bind().Attr<float>("eps").Arg<Floats>().Ret<Floats>());

// Adds the second operand, repeated as often as it takes, to a result that starts as the first.
ffi::Error Accumulate(Floats, Floats x, FloatResult total) {
  for (size_t i = 0; i < total->element_count(); ++i) total->typed_data()[i] += x.typed_data()[i % x.element_count()];
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(accumulate, Accumulate, ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Ret<Floats>());

// Copies memory, which shows the layouts.
ffi::Error Copy(Floats x, FloatResult y) {
  std::copy_n(x.typed_data(), x.element_count(), y->typed_data());
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(copy, Copy, ffi::Ffi::Bind().Arg<Floats>().Ret<Floats>());

// Returns its attributes: the numbers in one result, and the text in another.
ffi::Error Echo(int64_t whole, double real, bool flag, uint8_t small, ffi::Span<const int32_t> list,
                ffi::Dictionary nested, std::string_view text, FloatResult numbers, ffi::ResultBuffer<ffi::U8> bytes) {
  float found[] = {float(whole), float(real), float(flag), float(small), float(list[1]), *nested.get<float>("x")};
  std::copy_n(found, 6, numbers->typed_data());
  std::copy_n(text.data(), std::min(text.size(), bytes->element_count()), bytes->typed_data());
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(echo, Echo,
                              ffi::Ffi::Bind()
                                  .Attr<int64_t>("whole")
                                  .Attr<double>("real")
                                  .Attr<bool>("flag")
                                  .Attr<uint8_t>("small")
                                  .Attr<ffi::Span<const int32_t>>("list")
                                  .Attr<ffi::Dictionary>("nested")
                                  .Attr<std::string_view>("text")
                                  .Ret<Floats>()
                                  .Ret<ffi::Buffer<ffi::U8>>());

// Keeps a count between the calls of one executable.
struct Count {
  static inline ffi::TypeId id = {};
  float value = 0;
};
static auto count_info = ffi::MakeTypeInfo<Count>();
extern "C" void* count_type_id() { return &Count::id; }
extern "C" void* count_type_info() { return &count_info; }

ffi::ErrorOr<std::unique_ptr<Count>> StartCount() { return std::make_unique<Count>(); }
ffi::Error Tick(Count* count, FloatResult out) {
  *out->typed_data() = ++count->value;
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(start_count, StartCount, ffi::Ffi::BindInstantiate());
XLA_FFI_DEFINE_HANDLER_SYMBOL(tick, Tick, ffi::Ffi::Bind().Ctx<ffi::State<Count>>().Ret<Floats>());
