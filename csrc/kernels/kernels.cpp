// Compiled once for each instruction set: OCTAVO_ISA names its namespace, and OCTAVO_SIMD its header in simd/.
#include OCTAVO_SIMD

#include "kernels/attention.h"
#include "kernels/matmul.h"
#include "kernels/pack.h"
#include "kernels/recurrent.h"
#include "kernels/sample.h"

#define OCTAVO_QUOTE(word) #word
#define OCTAVO_NAME(macro) OCTAVO_QUOTE(macro)

namespace octavo::OCTAVO_ISA {

extern constexpr Kernels kernels{
    .name = OCTAVO_NAME(OCTAVO_ISA),
    .panel_count = panel_count,
    .panel_bytes = panel_bytes,
    .pack_panel = pack_panel,
    .pack_scratch = pack_scratch,
    .read_row = read_row,
    .add_scaled = add_scaled,
    .add_product = add_product,
    .clamp_row = clamp_row,
    .normalize = normalize,
    .row_tiling = row_tiling,
    .prepare_row = prepare_row,
    .multiply = multiply,
    .multiply_scratch = kMultiplyScratch,
    .lanes = kLanes,
    .lora_bytes = lora_bytes,
    .lora_shrink = lora_shrink,
    .kv_block_bytes = kv_block_bytes,
    .state_floats = state_floats,
    .store_heads = store_heads,
    .attend = attend,
    .merge_states = merge_states,
    .write_states = write_states,
    .convolve = convolve,
    .linear_attention = linear_attention,
    .sample = sample,
    .sample_scratch = sample_scratch,
};

}  // namespace octavo::OCTAVO_ISA
