// Numbers the rows of heads that the portable kernels load. What lies beyond a length gets no
// number, so it is never read, and may be NaN.
#pragma once

#include "kernels/attention/core/sequence.cuh"
#include "kernels/sm80/tile.cuh"

namespace jax_fused::portable {

// One head's rows from `query` on: of the queries, or of an array like them with `size` entries.
template <typename T>
JF_DEVICE sm80::StridedRows<T> query_rows(const AttentionShape& shape, const BatchOperand& array,
                                          int size, const Sequence& sequence, int head, int query) {
  const uint32_t row = array.batch(sequence.batch) * shape.queries + sequence.queries.start + query;
  return {static_cast<const T*>(array.data), size, row * shape.heads + head,
          static_cast<uint32_t>(shape.heads), sequence.band.rows - query};
}

// The same for keys or values that aren't paged.
template <typename T>
JF_DEVICE sm80::StridedRows<T> key_rows(const AttentionShape& shape, const BatchOperand& array,
                                        int size, const Sequence& sequence, int key_head, int key) {
  const uint32_t row = array.batch(sequence.batch) * shape.keys + sequence.keys.start + key;
  return {static_cast<const T*>(array.data), size, row * shape.key_heads + key_head,
          static_cast<uint32_t>(shape.key_heads), sequence.band.columns - key};
}

// Where one key lies. Making it starts the look-up of its page, so make it well before its use.
class KeyPlace {
 public:
  KeyPlace() = default;

  JF_DEVICE KeyPlace(const AttentionInputs& inputs, const Sequence& sequence, int key) {
    const Pages& pages = inputs.pages;
    // Pages behind the first query's window may belong to another sequence by now.
    if (key >= sequence.band.columns || key < sequence.band.low) return;
    if (pages.tables.data == nullptr) {
      row_ = sequence.keys.start + key;
    } else {
      row_ = pages.size.take_remainder(key);
      page_ = key < pages.width ? __ldg(table_of(pages, sequence) + key) : -1;
    }
  }

  static JF_DEVICE const int* table_of(const Pages& pages, const Sequence& sequence) {
    return entries_of<int>(pages.tables, sequence.batch, pages.width);
  }

  // Such a key loads as zeros. See missing_pages.cuh.
  JF_DEVICE bool is_missing(const Pages& pages) const {
    return pages.tables.data != nullptr && row_ >= 0 && !pages.has(page_);
  }

  template <typename T>
  JF_DEVICE sm80::GlobalRows<T> in(const AttentionInputs& inputs, const BatchOperand& array,
                                   int size, int batch, int key_head) const {
    const Pages& pages = inputs.pages;
    const uint32_t first =
        pages.tables.data == nullptr
            ? array.batch(batch) * inputs.shape.keys
            : (array.batch(batch) * pages.count + uint32_t(page_)) * pages.size.value<int>();
    const bool is_read = row_ >= 0 && !is_missing(pages);
    return {static_cast<const T*>(array.data), size,
            is_read ? static_cast<int>((first + row_) * inputs.shape.key_heads + key_head) : -1};
  }

  template <typename T>
  JF_DEVICE sm80::GlobalRows<T> keys(const AttentionInputs& inputs, int batch, int key_head) const {
    return in<T>(inputs, inputs.key, inputs.shape.head_size, batch, key_head);
  }

  template <typename T>
  JF_DEVICE sm80::GlobalRows<T> values(const AttentionInputs& inputs, int batch,
                                       int key_head) const {
    return in<T>(inputs, inputs.value, inputs.shape.value_size, batch, key_head);
  }

 private:
  int page_ = 0;
  int row_ = -1;
};

}  // namespace jax_fused::portable
