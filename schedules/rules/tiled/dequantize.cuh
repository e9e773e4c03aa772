// ---- Dequantisation. Each word here is a pair of 16-bit numbers. ----

template <int COUNT> HELPER void load_words(int* to, const void* from) {
  typedef typename Word<4 * COUNT>::type W;
  const W words = *(const W*)from;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) to[i] = ((const int*)&words)[i];
}

HELPER constexpr uint32_t twice(uint32_t x) { return x << 16 | x; }

// Ampere has no other arithmetic on bf16.
template <int BFLOAT> HELPER uint32_t fma2(uint32_t a, uint32_t b, uint32_t c) {
  if (BFLOAT) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// (x & mask) | set, in one instruction
HELPER uint32_t and_or(uint32_t x, uint32_t mask, uint32_t set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(x) : "r"(twice(mask)), "r"(twice(set)));
  return x;
}

// One fragment of X, from one word of 4-bit codes or two of 8-bit. `scales` holds the scales of the lane's
// two rows, and then their zero points. Only the multiplication by the scale rounds.
//
// An integer code is put in the low bits of a power of two whose last place is 1: 1024 in fp16, and 128 in
// bf16. Taking that power and the zero point away leaves code - zero.
template <int BITS, int FLOAT, int ZERO_POINTS, int BFLOAT>
HELPER void dequantize(int* fragment, const int* words, const int* scales) {
  constexpr uint32_t ONE = twice(BFLOAT ? 0x3f80 : 0x3c00), MINUS_ONE = ONE | twice(0x8000);
  constexpr uint32_t MINUS_ZERO = twice(0x8000);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = i % 2, of_row = row ? 0x3232 : 0x1010;
    const uint32_t word = words[BITS == 8 ? i / 2 : 0];
    // start - zero. Without zero points, the caller has already worked that out.
    const auto less_zero = [&](uint32_t start, uint32_t by_default) {
      if constexpr (ZERO_POINTS) return fma2<BFLOAT>(__byte_perm(scales[1], 0, of_row), MINUS_ONE, twice(start));
      else return twice(by_default);
    };
    uint32_t x;
    if constexpr (FLOAT) {  // the exponent moves to the low end of a wider one, and its bias is put right
      const uint32_t high = row ? word : word << 8;
      x = high & twice(0x8000) | (high & twice(0x7f00)) >> (BFLOAT ? 4 : 1);
      x = fma2<BFLOAT>(x, twice(BFLOAT ? 0x7b80 : 0x5c00), MINUS_ZERO);  // 2^120 or 2^8
    } else if constexpr (BITS == 4 && BFLOAT) {
      x = fma2<1>(and_or(word >> 4 * i, 0x000f, 0x4300), ONE, less_zero(0xc300, 0xc308));
    } else if constexpr (BITS == 4) {  // the second nibble is masked where it lies, and divided by 16
      x = and_or(word >> 8 * (i / 2), row ? 0x00f0 : 0x000f, 0x6400);
      x = row ? fma2<0>(x, twice(0x2c00), less_zero(0xd400, 0xd480)) : fma2<0>(x, ONE, less_zero(0xe400, 0xe408));
    } else if constexpr (BFLOAT) {  // only 7 bits fit, so the eighth chooses between taking 128 and 256 away
      x = fma2<1>(and_or(word >> 8 * row, 0x007f, 0x4300), ONE, and_or(~word >> 8 * row, 0x0080, 0xc300));
      if (ZERO_POINTS) x = fma2<1>(x, ONE, less_zero(0x4300, 0));
    } else {
      x = fma2<0>(and_or(word >> 8 * row, 0x00ff, 0x6400), ONE, less_zero(0xe400, 0xe480));
    }
    fragment[i] = fma2<BFLOAT>(x, __byte_perm(scales[0], 0, of_row), MINUS_ZERO);
  }
}

