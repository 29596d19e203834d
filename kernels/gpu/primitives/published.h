#pragma once

namespace primitives {

// Four words from each lane, which any lane may read. All lanes take part in making it and in each read.
struct Published {
  Words4 own;
  LS_DEVICE explicit Published(Words4 words) : own(words) {}
  LS_DEVICE u32 read(int lane, int word) const { return lane_read(own[word], lane); }
};

}  // namespace primitives
