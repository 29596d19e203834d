// All-reduce, reduce-scatter, all-gather, send and receive.
//
// A wave sends a packet with one store: 16 bytes of values from each of 31 lanes, and from the last a 64-bit checksum
// of them, of their place and of the collective's number. There is no ready flag, since one can arrive before its data:
// the receiver polls until the checksum holds. A stale, torn or damaged packet is therefore never used, and one that
// never comes right is a fault after a bounded wait.
//
// A rank cannot send in collective n + 2 before it has received n + 1, which each peer sent after reading all of n.
// So two boxes are enough.
#pragma once
#include "gemv_rows.h"
#include "primitives/peers.h"

constexpr int kCollectiveThreads = 256;
constexpr u32 kAllOnes = ~0u;

// The values in one lane's 16 bytes, all of one row. One to a word, they are fp32. Otherwise they are integers of
// 30 / PerWord bits times a power of two, whose exponent lies in the top two bits of the four words. So their range is
// fp32's, and if one is not finite, all arrive as NaN.
template <int PerWord>
struct Piece {
  static constexpr int kValues = 4 * PerWord, kBits = 30 / PerWord;
  float values[kValues];

  LS_DEVICE Words4 encoded() const {
    if constexpr (PerWord == 1) return {bits_of(values[0]), bits_of(values[1]), bits_of(values[2]), bits_of(values[3])};
    constexpr float kMost = (1 << (kBits - 1)) - 1;
    int highest = kBits;
    LS_UNROLL for (const float value : values) highest = greater(highest, bits_of(value) >> 23 & 255);
    const u32 exponent = highest == 255 ? 255 : highest + 2 - kBits;
    const float inverse = float_of((254 - exponent) << 23);
    Words4 words;
    LS_UNROLL for (int word = 0; word < 4; word++) {
      words[word] = exponent >> 2 * word << 30;
      LS_UNROLL for (int i = 0; i < PerWord; i++) {
        const float level = minimum(maximum(round_even(values[word * PerWord + i] * inverse), -kMost), kMost);
        words[word] |= (u32(int(level)) & ((1u << kBits) - 1)) << i * kBits;
      }
    }
    return words;
  }

  // Words of all ones give NaN.
  static LS_DEVICE Piece decoded(const Words4& words) {
    const u32 exponent = words[0] >> 30 | words[1] >> 30 << 2 | words[2] >> 30 << 4 | words[3] >> 30 << 6;
    const float step = float_of(exponent == 255 ? kAllOnes : exponent << 23);
    Piece piece;
    LS_UNROLL for (int i = 0; i < kValues; i++) {
      const u32 word = words[i / PerWord];
      const int level = int(word << (32 - kBits - i % PerWord * kBits)) >> (32 - kBits);
      piece.values[i] = PerWord == 1 ? float_of(word) : float(level) * step;
    }
    return piece;
  }
};

// Where a piece lies in one range of the columns of `rows` rows, which are `stride` apart. Its own are consecutive.
template <int PerWord>
struct PiecePlace {
  int width, row, first;  // within the range
  u32 start;              // of the range in that row
  bool exists;

  // By default, this lane's piece of the packet.
  LS_DEVICE PiecePlace(int packet, int rows, column_range columns, int stride, int index = lane_id(),
                       int count = LS_PACKET_PIECES)
      : width(columns.width) {
    const u32 piece = packet * LS_PACKET_PIECES + index, in_a_row = ceil_div(width, 4 * PerWord);
    exists = index < count && piece < rows * in_a_row;
    row = exists ? piece / in_a_row : 0, first = exists ? (piece - row * in_a_row) * 4 * PerWord : 0;
    start = row * stride + columns.first;
  }

  // With zeros for what lies outside the rows. Rows of whole fours are read and written four at a time.
  LS_DEVICE Piece<PerWord> load(const float* x) const {
    Piece<PerWord> piece;
    if (width % 4 == 0) {
      LS_UNROLL for (int i = 0; i < 4 * PerWord; i++) {
        piece.values[i] = (x + (start + lesser(first + i / 4 * 4, width - 4)))[i % 4];
      }
    } else {
      LS_UNROLL for (int i = 0; i < 4 * PerWord; i++) piece.values[i] = x[start + lesser(first + i, width - 1)];
    }
    keep_order();
    LS_UNROLL for (int i = 0; i < 4 * PerWord; i++) piece.values[i] = has(i) ? piece.values[i] : 0;
    return piece;
  }

  LS_DEVICE void store(const Piece<PerWord>& piece, float* out) const {
    out += start + first;
    LS_UNROLL for (int four = 0; four < 4 * PerWord; four += 4) {
      if (has(four + 3)) {
        LS_UNROLL for (int i = four; i < four + 4; i++) out[i] = piece.values[i];
        keep_order();
      } else {
        LS_UNROLL for (int i = four; i < four + 3; i++) {
          if (has(i)) out[i] = piece.values[i];
        }
      }
    }
  }

  LS_DEVICE bool has(int i) const { return exists && first + i < width; }
};

// One wave's use of the boxes of one collective.
class Mailboxes {
 public:
  LS_DEVICE explicit Mailboxes(const collective_arguments& args)
      : args_(args), number_(args.batch->first_exchange + args.index), patience_(args.patience) {}

  LS_DEVICE void send(int rank, int packet, Words4 words) const {
    const Words2 check = checksum(packet, words);
    if (lane_id() == LS_PACKET_PIECES) words = Words4{check[0], check[1], 0, 0};
    store_shared(reinterpret_cast<Words4*>(args_.outboxes[rank]) + place_of(packet), words);
  }

  // After a fault the values are not numbers, so that nothing made from them can become a token.
  LS_DEVICE Words4 receive(int rank, int packet) {
    constexpr u32 kLooksBetweenFaultChecks = 1024;
    Words4* const fault = reinterpret_cast<Words4*>(args_.fault);
    LS_ROLLED for (u32 look = kLooksAPoll;; look += kLooksAPoll) {
      const Words4 words = load_shared(reinterpret_cast<const Words4*>(args_.inboxes[rank]) + place_of(packet));
      const Words2 check = checksum(packet, words);
      if (ballot(words[0] == check[0] && words[1] == check[1]) >> LS_PACKET_PIECES) return words;
      if (look >= patience_ || (look % kLooksBetweenFaultChecks == 0 && ballot(load_shared(fault)[0]))) break;
      pause_briefly();
    }
    store_shared(fault, Words4{1, 0, 0, 0});
    patience_ = 0;
    return Words4{kAllOnes, kAllOnes, kAllOnes, kAllOnes};
  }

 private:
  LS_DEVICE u32 place_of(int packet) const { return (number_ % 2 * args_.box_packets + packet) * 32 + lane_id(); }

  // Each step can be undone, so neither another number nor a change to a single word goes unnoticed.
  LS_DEVICE Words2 checksum(int packet, const Words4& words) const {
    const auto half = [&](u32 odd, int shift) {
      u32 hash = (place_of(packet) + 1) * odd;
      LS_UNROLL for (int i = 0; i < 4; i++) {
        hash = (hash ^ words[i]) * odd;
        hash ^= hash >> shift;
      }
      return number_ + fold(lane_id() < LS_PACKET_PIECES ? hash : 0, [](u32 a, u32 b) { return a + b; });
    };
    return {half(0x9e3779b1, 15), half(0x85ebca6b, 13)};
  }

  const collective_arguments& args_;
  const u32 number_;
  u32 patience_;
};

// A packet is no whole number of units, but a workgroup's eight are. So their pieces change hands in LDS.
class PiecesForGemv {
  static constexpr int kPieces = kCollectiveThreads / 32 * LS_PACKET_PIECES;

 public:
  LS_DEVICE PiecesForGemv(const gemv_rows& to, int first_packet, int rows, column_range columns)
      : place_(first_packet, rows, columns, to.width, thread_id(), kPieces),
        writer_(to, columns.first + place_.first) {}

  LS_DEVICE void write(const Piece<2>& own) const {
    LS_SHARED Piece<2> pieces[kPieces];
    if (lane_id() < LS_PACKET_PIECES) pieces[wave_id() * LS_PACKET_PIECES + lane_id()] = own;
    lds_barrier();
    const Piece<2> piece = pieces[lesser(thread_id(), kPieces - 1)];
    writer_.write(place_.row, piece.values, place_.exists);
    lds_barrier();
  }

 private:
  const PiecePlace<2> place_;
  const GemvRowWriter<8> writer_;
};

// A rank uses its own values as it sent them, so all get the same bits. A wave sends one packet ahead of the one that
// it waits for, which keeps the bus busy while it adds.
template <int PerWord>
LS_DEVICE void exchange(const collective_arguments& args) {
  using Place = PiecePlace<PerWord>;
  const collective_op& op = args.op;
  // A pass that was trimmed to nothing still sends a row, which nothing reads: the boxes rely on every collective.
  const int rows = op.whole_buffer ? 1 : greater(output_rows(*args.batch, op.last_row), 1);
  const auto packets_of = [&](int width) { return ceil_div(rows * ceil_div(width, 4 * PerWord), LS_PACKET_PIECES); };
  const int waves = groups_x() * (kCollectiveThreads / 32), end = packets_of(op.widest);
  Mailboxes boxes(args);

  // Returns what this rank sends to itself.
  const auto give = [&](int packet) {
    Words4 words{}, own{};
    int loaded = -1;  // the first column of the range that `words` is of
    LS_ROLLED for (int rank = 0; rank < op.world; rank++) {
      const column_range columns = op.sent[rank];
      if (packet >= packets_of(columns.width)) continue;
      if (columns.first != loaded) words = Place(packet, rows, columns, op.x_width).load(op.x).encoded();
      loaded = columns.first;
      if (rank == op.rank) own = words;
      if (args.outboxes[rank]) boxes.send(rank, packet, words);
    }
    return own;
  };
  // Stores what one rank has sent, or the sum of what all have.
  const auto take = [&](int packet, int source, const Words4& own) {
    Piece<PerWord> result{};
    if (packet >= packets_of(op.received[source].width)) return result;
    const Place place(packet, rows, op.received[source], op.out_width);
    const Piece<PerWord> added = op.add_to ? place.load(op.add_to) : Piece<PerWord>{};
    LS_ROLLED for (int rank = source; rank < (op.reduce ? op.world : source + 1); rank++) {
      const Piece<PerWord> piece = Piece<PerWord>::decoded(rank == op.rank ? own : boxes.receive(rank, packet));
      LS_UNROLL for (int i = 0; i < 4 * PerWord; i++) {
        result.values[i] = rank == source ? piece.values[i] : result.values[i] + piece.values[i];
      }
    }
    if (op.add_to) {
      LS_UNROLL for (int i = 0; i < 4 * PerWord; i++) result.values[i] += added.values[i];
    }
    place.store(result, op.out);
    return result;
  };

  Words4 ahead{};
  LS_ROLLED for (int first = group_x() * (kCollectiveThreads / 32) - waves; first < end; first += waves) {
    const int packet = first + wave_id();
    const Words4 own = ahead;
    if (packet + waves < end) ahead = give(packet + waves);
    if (first < 0 || !op.out) continue;
    LS_ROLLED for (int source = 0; source < (op.reduce ? 1 : op.world); source++) {
      if constexpr (PerWord == 2) {
        if (args.for_gemv.fragments) {
          const PiecesForGemv pieces(args.for_gemv, first, rows, op.received[source]);
          pieces.write(take(packet, source, own));
          continue;
        }
      }
      take(packet, source, own);
    }
  }
}

// Grid: any number of workgroups that are resident together.
LS_KERNEL(kCollectiveThreads) void collective(const collective_arguments args) {
  if (args.op.values_a_word == 1)
    exchange<1>(args);
  else if (args.op.values_a_word == 2)
    exchange<2>(args);
  else
    exchange<3>(args);
}
