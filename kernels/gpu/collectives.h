// All-reduce, all-gather, send and receive between two ranks. There is no ready flag, since one can arrive before its
// data: each packet of three values carries a checksum of them, of its index and of the collective's number, and the
// receiver polls until the checksum holds. A stale, torn or damaged packet is therefore never used, and one that never
// comes right is a fault after a bounded wait.
//
// A rank cannot send in collective n + 2 before it has received n + 1, which its peer sent after reading all of n.
// So two boxes are enough.
#pragma once
#include "primitives/peers.h"
#include "waves.h"

constexpr int kCollectiveThreads = 256, kPacketValues = 3;

// Each step can be undone, so no change to a single word goes unnoticed.
LS_DEVICE u32 check_of(const Words4& packet, u32 number, u32 place) {
  const auto stir = [](u32 check, u32 word) {
    check = (check ^ word) * 0x9e3779b1;
    return check ^ check >> 15;
  };
  return stir(stir(stir(stir(stir(1, number), place), packet[0]), packet[1]), packet[2]);
}

// After a fault the values are not numbers, so that nothing made from them can become a token.
LS_DEVICE Words4 receive(const collective_arguments& args, const Words4* box, u32 number, u32 place) {
  constexpr u32 kLooksBetweenFaultChecks = 1024, kNotANumber = kInfinityBits | 1 << 22;
  Words4* const fault = reinterpret_cast<Words4*>(args.fault);
  LS_ROLLED for (u32 look = 1;; look++) {
    const Words4 packet = load_shared(box + place);
    if (packet[3] == check_of(packet, number, place)) return packet;
    if (look >= args.patience || (look % kLooksBetweenFaultChecks == 0 && load_shared(fault)[0])) break;
    pause_briefly();
  }
  store_shared(fault, Words4{1, 0, 0, 0});
  return Words4{kNotANumber, kNotANumber, kNotANumber, 0};
}

// Grid: any number of workgroups that are resident together.
LS_KERNEL(kCollectiveThreads) void collective(const collective_arguments args) {
  const collective_op& op = args.op;
  const u32 number = args.batch->first_exchange + args.index, box = number % 2 * args.box_packets;
  // A pass that was trimmed to nothing still sends a row, which nothing reads: the boxes rely on every collective.
  const int rows = op.whole_buffer ? 1 : greater(output_rows(*args.batch, op.last_row), 1);
  const int out_width = op.width + op.peer_width;
  const int own = group_x() * kCollectiveThreads + thread_id(), threads = groups_x() * kCollectiveThreads;

  for (int place = own; args.outbox && place * kPacketValues < rows * op.width; place += threads) {
    Words4 packet{};
    LS_UNROLL for (int i = 0; i < kPacketValues; i++) {
      const int at = place * kPacketValues + i;
      if (at >= rows * op.width) continue;
      packet[i] = bits_of(op.x[at]);
      if (op.out && !op.reduce)
        op.out[at / op.width * out_width + (op.rank ? op.peer_width : 0) + at % op.width] = op.x[at];
    }
    packet[3] = check_of(packet, number, place);
    store_shared(reinterpret_cast<Words4*>(args.outbox) + box + place, packet);
  }

  for (int place = own; args.inbox && place * kPacketValues < rows * op.peer_width; place += threads) {
    const Words4 packet = receive(args, reinterpret_cast<const Words4*>(args.inbox) + box, number, place);
    LS_UNROLL for (int i = 0; i < kPacketValues; i++) {
      const int at = place * kPacketValues + i;
      if (at >= rows * op.peer_width) continue;
      const float theirs = float_of(packet[i]);
      if (op.reduce)
        op.out[at] = op.rank ? theirs + op.x[at] : op.x[at] + theirs;  // in rank order
      else
        op.out[at / op.peer_width * out_width + (op.rank ? 0 : op.width) + at % op.peer_width] = theirs;
    }
  }
}
