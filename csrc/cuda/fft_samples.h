// The two ends of a convolution on the caller's tensors: dtypes, windows, the right-angle factor, the skip
// term and the gate.
//
// A warp moves 32 neighbouring elements at a time, so nothing needs to be aligned.
#pragma once

#include "fft_call.h"
// After the lane type.
#include "../math/activations.h"

namespace ssm::fft_conv {

class Samples {
 public:
  SSM_INLINE Samples(const Call& call, const Place& place)
      : call_(call), place_(place), first_slots_(call.first_slots & ((1u << place.used_slots) - 1)) {}

  // The skip term is a part of the first tap.
  SSM_INLINE Column filter() const {
    const Words taps = load<uint32_t>(call_.filter, {}, first_taps(call_.taps));
    const Words skip = load<uint32_t>(call_.skip, {}, first_taps(1));
    return twisted(
        [&](int i) { return (__uint_as_float(taps[i]) + __uint_as_float(skip[i])) * call_.scale; });
  }

  SSM_INLINE void put_d_filter(unsigned run, const Column& x) const {
    const Reals taps = untwisted(x, call_.scale);
    store<float>(call_.d_filter, {run, 0, 0}, first_taps(call_.taps), taps);
    store<float>(call_.d_skip, {run, 0, 0}, first_taps(1), taps);
  }

  SSM_INLINE Column input(Item item) const {
    const Reals u = widened(call_.u, load(call_.u, window(item), known(item)));
    return twisted([&](int i) { return u[i]; });
  }

  // A load starts here and is awaited where it is used, with a transform in between.
  struct Gate {
    Slots<uint32_t> words;
  };

  SSM_INLINE Gate fetch_gate(Item item) const {
    return {call_.gate.address ? load(call_.gate, window(item), own(item)) : Words{}};
  }

  SSM_INLINE void put_output(Item item, const Column& x, const Gate& gate) const {
    Reals y = untwisted(x);
    if (call_.gate.address) apply(gate.words, y);
    store(call_.out, window(item), own(item), y);
  }

  // The gradient of the convolution's result y.
  SSM_INLINE Column d_y(Item item) const {
    const unsigned slots = onward(item);
    const Words incoming = load(call_.d_out, window(item), slots);
    const Words gate = call_.gate.address ? load(call_.gate, window(item), slots) : Words{};
    Reals d_y = widened(call_.d_out, incoming);
    if (call_.gate.address) apply(gate, d_y);
    return twisted([&](int i) { return d_y[i]; });
  }

  // The same, and with y at hand it stores the gate's gradient.
  SSM_INLINE Column d_y(Item item, const Column& x) const {
    const unsigned slots = onward(item);
    Reals d_gate = untwisted(x);
    const Words incoming = load(call_.d_out, window(item), slots);
    const Reals gate = widened(call_.gate, load(call_.gate, window(item), slots));
    Reals d_y = widened(call_.d_out, incoming);
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      const Activation<float> activation = silu(gate[i]);
      d_gate[i] *= d_y[i] * activation.slope;
      d_y[i] *= activation.value;
    }
    store(call_.d_gate, window(item), slots, d_gate);
    return twisted([&](int i) { return d_y[i]; });
  }

  SSM_INLINE void put_d_input(Item item, const Column& x) const {
    store(call_.d_u, window(item), own(item), untwisted(x));
  }

  // Asks L2 for what the item will read. Of 16 neighbouring columns, each takes another slot.
  SSM_INLINE void prefetch(Item item, bool backward) const {
    const unsigned slot = threadIdx.x % kSlots, wanted = known(item) & 1 << slot;
    const auto ask = [&](const Rows& rows) {
      prefetch_if(wanted & rows.slots, slot_address(rows, first_address(rows, window(item)), slot));
    };
    ask(call_.u), ask(call_.gate);
    if (backward) ask(call_.d_out);
  }

 private:
  using Words = Slots<uint32_t>;
  using Reals = Slots<float>;

  // Where a window's first point lies in a tensor.
  struct Origin {
    unsigned batch, window, lead;
  };

  SSM_INLINE Origin window(Item item) const { return {item.batch, item.window, call_.lead}; }

  // A bit for each slot whose point lies from `begin` to before `end`.
  SSM_INLINE unsigned between(unsigned begin, unsigned end) const {
    return ((1u << place_.points_before(end)) - (1u << place_.points_before(begin))) * first_slots_;
  }

  // Pinned, or the filter's masks would be kept for its gradient, in registers that the loop needs.
  SSM_INLINE unsigned first_taps(int count) const { return between(0, pinned(count)); }

  // The samples that a window answers for; those and the ones before; those and the ones after.
  SSM_INLINE unsigned own(Item item) const { return between(call_.lead, own_end(item)); }
  SSM_INLINE unsigned known(Item item) const {
    return between(call_.lead - hops_within(item.window, call_.lead), own_end(item));
  }
  SSM_INLINE unsigned onward(Item item) const {
    const unsigned room = call_.size - call_.lead - call_.last_hop;
    return between(call_.lead, call_.size - room + hops_within(call_.windows - 1 - item.window, room));
  }
  SSM_INLINE unsigned own_end(Item item) const {
    return call_.lead + (item.window + 1 < call_.windows ? call_.hop : call_.last_hop);
  }
  SSM_INLINE unsigned hops_within(unsigned hops, unsigned most) const {
    return min(uint64_t{hops} * call_.hop, uint64_t{most});
  }

  SSM_INLINE int64_t first_address(const Rows& rows, Origin origin) const {
    // Pinned, or the thread's part of each tensor's address would be kept in registers from item to item.
    const int64_t time =
        pinned(int64_t{origin.window} * call_.hop + static_cast<int>(place_.column - origin.lead));
    return pinned(rows.address + origin.batch * rows.batch_bytes + place_.group * rows.group_bytes +
                  time * rows.element_bytes);
  }

  static SSM_INLINE int64_t slot_address(const Rows& rows, int64_t first, int slot) {
    return first + uint64_t{rows.slot_elements[slot]} * rows.element_bytes;
  }

  template <class Word>
  SSM_INLINE Words load(const Rows& rows, Origin origin, unsigned slots) const {
    const int64_t first = first_address(rows, origin);
    slots &= rows.slots;
    Words words;
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      words[i] = load_or_zero<Word>(slots & 1 << i, slot_address(rows, first, i));
    }
    return words;
  }

  SSM_INLINE Words load(const Rows& rows, Origin origin, unsigned slots) const {
    return rows.element_bytes == 2 ? load<uint16_t>(rows, origin, slots)
                                   : load<uint32_t>(rows, origin, slots);
  }

  static SSM_INLINE Reals widened(const Rows& rows, const Words& words) {
    Reals x;
    if (rows.is_float16) {
#pragma unroll
      for (int i = 0; i < kSlots; ++i) x[i] = from_float16(words[i]);
    } else {
      const int shift = 32 - 8 * rows.element_bytes;
#pragma unroll
      for (int i = 0; i < kSlots; ++i) x[i] = __uint_as_float(words[i] << shift);
    }
    return x;
  }

  template <class Element>
  SSM_INLINE void store(const Rows& rows, Origin origin, unsigned slots, const Reals& x) const {
    const int64_t first = first_address(rows, origin);
    slots &= rows.slots;
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      store_narrowed_if<Element>(slots & 1 << i, slot_address(rows, first, i), x[i]);
    }
  }

  SSM_INLINE void store(const Rows& rows, Origin origin, unsigned slots, const Reals& x) const {
    if (rows.element_bytes == 4) return store<float>(rows, origin, slots, x);
    rows.is_float16 ? store<Float16>(rows, origin, slots, x) : store<BFloat16>(rows, origin, slots, x);
  }

  SSM_INLINE void apply(const Words& gate_words, Reals& x) const {
    const Reals gate = widened(call_.gate, gate_words);
#pragma unroll
    for (int i = 0; i < kSlots; ++i) x[i] *= silu(gate[i]).value;
  }

  template <class Sample>
  SSM_INLINE Column twisted(Sample sample) const {
    Column x;
#pragma unroll
    for (int i = 0; i < kSlots; ++i) x[i] = call_.twists[i] * sample(i);
    return x;
  }

  // The imaginary part would be the convolution's tail, past the window.
  SSM_INLINE Reals untwisted(const Column& x, float scale = 1.0f) const {
    Reals y;
#pragma unroll
    for (int i = 0; i < kSlots; ++i) y[i] = conj_mul(call_.twists[i], x[i]).re * scale;
    return y;
  }

  const Call& call_;
  const Place& place_;
  unsigned first_slots_;  // a bit for the first slot of each channel that exists
};

}  // namespace ssm::fft_conv
