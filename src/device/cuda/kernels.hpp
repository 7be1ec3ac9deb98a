#pragma once

namespace millpond::cu {

/// The pool's two kernels, as PTX, so that building needs no toolkit.
///
/// `sleep(nanoseconds)` spins in one thread. `gather(to, plan)` copies the elements that a
/// core::Gather describes to consecutive addresses, one per thread in a grid-stride loop.
constexpr const char* kKernels = R"(
.version 6.0
.target sm_50
.address_size 64

.visible .entry sleep(.param .u64 nanoseconds) {
  .reg .pred %waiting;
  .reg .u64 %now, %end;
  ld.param.u64 %end, [nanoseconds];
  mov.u64 %now, %globaltimer;
  add.u64 %end, %end, %now;
spin:
  mov.u64 %now, %globaltimer;
  setp.lt.u64 %waiting, %now, %end;
  @%waiting bra spin;
  ret;
}

.visible .entry gather(.param .u64 to, .param .align 8 .b8 plan[1056]) {
  .reg .pred %done;
  .reg .u16 %byte;
  .reg .u32 %a, %b;
  .reg .u64 %to, %from, %item, %count, %rank, %index, %step, %axis, %end;
  .reg .u64 %rest, %extent, %stride, %digit, %source, %target;
  ld.param.u64 %to, [to];
  ld.param.u64 %from, [plan];
  ld.param.u64 %item, [plan+8];
  ld.param.u64 %count, [plan+16];
  ld.param.u64 %rank, [plan+24];
  mov.u32 %b, %ntid.x;
  mov.u32 %a, %nctaid.x;
  mul.wide.u32 %step, %a, %b;
  mov.u32 %a, %ctaid.x;
  mul.wide.u32 %index, %a, %b;
  mov.u32 %a, %tid.x;
  cvt.u64.u32 %rest, %a;
  add.u64 %index, %index, %rest;
next_element:
  setp.ge.u64 %done, %index, %count;
  @%done ret;
  mov.u64 %rest, %index;
  mov.u64 %source, %from;
  mov.u64 %axis, plan;
  mad.lo.u64 %end, %rank, 16, %axis;
next_axis:
  setp.ge.u64 %done, %axis, %end;
  @%done bra copy;
  ld.param.u64 %extent, [%axis+32];
  ld.param.u64 %stride, [%axis+40];
  rem.u64 %digit, %rest, %extent;
  div.u64 %rest, %rest, %extent;
  mad.lo.u64 %source, %digit, %stride, %source;
  add.u64 %axis, %axis, 16;
  bra next_axis;
copy:
  mad.lo.u64 %target, %index, %item, %to;
  add.u64 %end, %target, %item;
next_byte:
  ld.global.u8 %byte, [%source];
  st.global.u8 [%target], %byte;
  add.u64 %source, %source, 1;
  add.u64 %target, %target, 1;
  setp.ge.u64 %done, %target, %end;
  @!%done bra next_byte;
  add.u64 %index, %index, %step;
  bra next_element;
}
)";

}  // namespace millpond::cu
