/**
 * Every instruction form that can be emitted, in the notation of Intel's manual: the syntax, where each operand is
 * encoded, and the opcode. The encodings are R (ModRM.reg), M (ModRM.rm), V (VEX.vvvv), O (added to the opcode), I (an
 * immediate), S (a register in an immediate's top half) and D (a jump's distance). The first row that fits is used.
 */
type Row = readonly [syntax: string, encodings: string, opcode: string];

const GENERAL: readonly Row[] = [
  ["mov r64, r64/m64", "RM", "W 8B"],
  ["mov m64, r64", "MR", "W 89"],
  ["mov m32, r32", "MR", "89"],
  ["mov r32, imm32", "OI", "B8"],
  ["mov r64, imm32", "MI", "W C7 /0"],
  ["mov r64, imm64", "OI", "W B8"],
  ["movsxd r64, m32", "RM", "W 63"],
  ["movzx r64, m8", "RM", "W 0F B6"],
  ["lea r64, m", "RM", "W 8D"],
  ["add r64, r64", "RM", "W 03"],
  ["add r64, imm8", "MI", "W 83 /0"],
  ["add r64, imm32", "MI", "W 81 /0"],
  ["sub r64, r64", "RM", "W 2B"],
  ["and r64, imm32", "MI", "W 81 /4"],
  ["cmp r64, r64", "RM", "W 3B"],
  ["cmp r64, imm8", "MI", "W 83 /7"],
  ["cmp r64, imm32", "MI", "W 81 /7"],
  ["imul r64, r64", "RM", "W 0F AF"],
  ["imul r64, r64, imm32", "RMI", "W 69"],
  ["neg r64", "M", "W F7 /3"],
  ["dec r64", "M", "W FF /1"],
  ["sar r64, uimm8", "MI", "W C1 /7"],
  ["cmovl r64, r64", "RM", "W 0F 4C"],
  ["cmovg r64, r64", "RM", "W 0F 4F"],
  ["push r64", "O", "50"],
  ["pop r64", "O", "58"],
  ["jmp rel32", "D", "E9"],
  ["jmp r64", "M", "FF /4"],
  ["call r64", "M", "FF /2"],
  ["jne rel8", "D", "75"],
  ["je rel32", "D", "0F 84"],
  ["jne rel32", "D", "0F 85"],
  ["jl rel32", "D", "0F 8C"],
  ["jge rel32", "D", "0F 8D"],
  ["jle rel32", "D", "0F 8E"],
  ["jg rel32", "D", "0F 8F"],
  ["ret", "", "C3"],
  ["nop", "", "90"],
  ["nop m32", "M", "0F 1F /0"],
  ["prefetcht0 m8", "M", "0F 18 /1"],
  ["prefetchw m8", "M", "0F 0D /1"],
  ["cpuid", "", "0F A2"],
  ["xgetbv", "", "0F 01 D0"],
];

const VECTOR: readonly Row[] = [
  ["movups xmm, m128", "RM", "0F 10"],
  ["movups m128, xmm", "MR", "0F 11"],
  ["vzeroupper", "", "VEX.128.NP.0F 77"],
  ["vmovups ymm, ymm/m256", "RM", "VEX.256.NP.0F 10"],
  ["vmovups m256, ymm", "MR", "VEX.256.NP.0F 11"],
  ["vmovups xmm, m128", "RM", "VEX.128.NP.0F 10"],
  ["vmovups m128, xmm", "MR", "VEX.128.NP.0F 11"],
  ["vmovd xmm, r32/m32", "RM", "VEX.128.66.0F 6E"],
  ["vmovd m32, xmm", "MR", "VEX.128.66.0F 7E"],
  ["vmovq xmm, m64", "RM", "VEX.128.F3.0F 7E"],
  ["vmovq m64, xmm", "MR", "VEX.128.66.0F D6"],
  ["vpinsrb xmm, xmm, m8, uimm8", "RVMI", "VEX.128.66.0F3A 20"],
  ["vpinsrw xmm, xmm, m16, uimm8", "RVMI", "VEX.128.66.0F C4"],
  ["vpinsrd xmm, xmm, m32, uimm8", "RVMI", "VEX.128.66.0F3A 22"],
  ["vpextrb m8, xmm, uimm8", "MRI", "VEX.128.66.0F3A 14"],
  ["vpextrw m16, xmm, uimm8", "MRI", "VEX.128.66.0F3A 15"],
  ["vpextrd m32, xmm, uimm8", "MRI", "VEX.128.66.0F3A 16"],
  ["vinserti128 ymm, ymm, xmm, uimm8", "RVMI", "VEX.256.66.0F3A 38"],
  ["vextracti128 xmm, ymm, uimm8", "MRI", "VEX.256.66.0F3A 39"],
  ["vpbroadcastb ymm, m8", "RM", "VEX.256.66.0F38 78"],
  ["vpbroadcastw ymm, m16", "RM", "VEX.256.66.0F38 79"],
  ["vbroadcastss ymm, xmm/m32", "RM", "VEX.256.66.0F38 18"],
  ["vpgatherdd ymm, vm32y, ymm", "RMV", "VEX.256.66.0F38 90"],
  ["vpmovsxbd ymm, xmm/m64", "RM", "VEX.256.66.0F38 21"],
  ["vpmovsxwd ymm, xmm/m128", "RM", "VEX.256.66.0F38 23"],
  ["vpmovzxbd ymm, xmm/m64", "RM", "VEX.256.66.0F38 31"],
  ["vpmovzxwd ymm, xmm/m128", "RM", "VEX.256.66.0F38 33"],
  ["vcvtph2ps ymm, xmm/m128", "RM", "VEX.256.66.0F38 13"],
  ["vcvtps2ph xmm, ymm, uimm8", "MRI", "VEX.256.66.0F3A 1D"],
  ["vcvtdq2ps ymm, ymm/m256", "RM", "VEX.256.NP.0F 5B"],
  ["vcvtps2dq ymm, ymm/m256", "RM", "VEX.256.66.0F 5B"],

  ["vaddps ymm, ymm, ymm/m256", "RVM", "VEX.256.NP.0F 58"],
  ["vmulps ymm, ymm, ymm/m256", "RVM", "VEX.256.NP.0F 59"],
  ["vsubps ymm, ymm, ymm/m256", "RVM", "VEX.256.NP.0F 5C"],
  ["vminps ymm, ymm, ymm/m256", "RVM", "VEX.256.NP.0F 5D"],
  ["vdivps ymm, ymm, ymm/m256", "RVM", "VEX.256.NP.0F 5E"],
  ["vmaxps ymm, ymm, ymm/m256", "RVM", "VEX.256.NP.0F 5F"],
  ["vsqrtps ymm, ymm/m256", "RM", "VEX.256.NP.0F 51"],
  ["vroundps ymm, ymm/m256, uimm8", "RMI", "VEX.256.66.0F3A 08"],
  ["vcmpps ymm, ymm, ymm/m256, uimm8", "RVMI", "VEX.256.NP.0F C2"],
  ["vfmadd132ps ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F38 98"],
  ["vfmadd213ps ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F38 A8"],
  ["vfmadd231ps ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F38 B8"],

  ["vpaddd ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F FE"],
  ["vpaddw ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F FD"],
  ["vpsubd ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F FA"],
  ["vpmulld ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F38 40"],
  ["vpminsd ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F38 39"],
  ["vpmaxsd ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F38 3D"],
  ["vpabsd ymm, ymm/m256", "RM", "VEX.256.66.0F38 1E"],
  ["vpcmpeqd ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F 76"],
  ["vpcmpgtd ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F 66"],
  ["vpmaddwd ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F F5"],
  ["vpmaddubsw ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F38 04"],
  ["vpdpbusd ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F38 50"],
  ["vpand ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F DB"],
  ["vpor ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F EB"],
  ["vpxor ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F EF"],
  ["vpslld ymm, ymm, uimm8", "VMI", "VEX.256.66.0F 72 /6"],
  ["vpsrld ymm, ymm, uimm8", "VMI", "VEX.256.66.0F 72 /2"],
  ["vpsrad ymm, ymm, uimm8", "VMI", "VEX.256.66.0F 72 /4"],
  ["vpsllw ymm, ymm, uimm8", "VMI", "VEX.256.66.0F 71 /6"],
  ["vpsraw ymm, ymm, uimm8", "VMI", "VEX.256.66.0F 71 /4"],

  ["vblendvps ymm, ymm, ymm/m256, ymm", "RVMS", "VEX.256.66.0F3A 4A"],
  ["vpshufb ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F38 00"],
  ["vpshufd ymm, ymm/m256, uimm8", "RMI", "VEX.256.66.0F 70"],
  ["vpermq ymm, ymm/m256, uimm8", "RMI", "VEX.256.66.0F3A W 00"],
  ["vperm2i128 ymm, ymm, ymm, uimm8", "RVMI", "VEX.256.66.0F3A 46"],
  ["vpunpckldq ymm, ymm, ymm", "RVM", "VEX.256.66.0F 62"],
  ["vpunpckhdq ymm, ymm, ymm", "RVM", "VEX.256.66.0F 6A"],
  ["vpunpcklqdq ymm, ymm, ymm", "RVM", "VEX.256.66.0F 6C"],
  ["vpunpckhqdq ymm, ymm, ymm", "RVM", "VEX.256.66.0F 6D"],
];

/** `m32bcst` is an embedded broadcast. Where a VEX form above fits too, it is taken, being shorter. */
const AVX512: readonly Row[] = [
  ["kmovw k, m16", "RM", "VEX.128.NP.0F 90"],
  ["kxnorw k, k, k", "RVM", "VEX.256.NP.0F 46"],
  ["vpmovm2d zmm, k", "RM", "EVEX.512.F3.0F38 38"],

  ["vmovups zmm, zmm/m512", "RM", "EVEX.512.NP.0F 10"],
  ["vmovups m512, zmm", "MR", "EVEX.512.NP.0F 11"],
  ["vmovups ymm, m256", "RM", "EVEX.256.NP.0F 10"],
  ["vmovups m256, ymm", "MR", "EVEX.256.NP.0F 11"],
  ["vmovups xmm, m128", "RM", "EVEX.128.NP.0F 10"],
  ["vmovups m128, xmm", "MR", "EVEX.128.NP.0F 11"],
  ["vmovdqu16 ymm, m256", "RM", "EVEX.256.F2.0F W 6F"],
  ["vmovdqu16 m256, ymm", "MR", "EVEX.256.F2.0F W 7F"],
  ["vmovdqu16 xmm, m128", "RM", "EVEX.128.F2.0F W 6F"],
  ["vmovdqu16 m128, xmm", "MR", "EVEX.128.F2.0F W 7F"],
  ["vmovdqu8 xmm, m128", "RM", "EVEX.128.F2.0F 6F"],
  ["vmovdqu8 m128, xmm", "MR", "EVEX.128.F2.0F 7F"],
  ["vmovd xmm, m32", "RM", "EVEX.128.66.0F 6E"],
  ["vmovd m32, xmm", "MR", "EVEX.128.66.0F 7E"],
  ["vmovq xmm, m64", "RM", "EVEX.128.F3.0F W 7E"],
  ["vmovq m64, xmm", "MR", "EVEX.128.66.0F W D6"],
  ["vpinsrb xmm, xmm, m8, uimm8", "RVMI", "EVEX.128.66.0F3A 20"],
  ["vpinsrw xmm, xmm, m16, uimm8", "RVMI", "EVEX.128.66.0F C4"],
  ["vpinsrd xmm, xmm, m32, uimm8", "RVMI", "EVEX.128.66.0F3A 22"],
  ["vpextrb m8, xmm, uimm8", "MRI", "EVEX.128.66.0F3A 14"],
  ["vpextrw m16, xmm, uimm8", "MRI", "EVEX.128.66.0F3A 15"],
  ["vpextrd m32, xmm, uimm8", "MRI", "EVEX.128.66.0F3A 16"],
  ["vinserti32x4 zmm, zmm, xmm, uimm8", "RVMI", "EVEX.512.66.0F3A 38"],
  ["vextracti32x4 xmm, zmm, uimm8", "MRI", "EVEX.512.66.0F3A 39"],
  ["vpbroadcastb zmm, m8", "RM", "EVEX.512.66.0F38 78"],
  ["vpbroadcastw zmm, m16", "RM", "EVEX.512.66.0F38 79"],
  ["vpbroadcastd zmm, r32", "RM", "EVEX.512.66.0F38 7C"],
  ["vbroadcastss zmm, m32", "RM", "EVEX.512.66.0F38 18"],
  ["vpgatherdd zmm, vm32z", "RM", "EVEX.512.66.0F38 90"],
  ["vpmovsxbd zmm, xmm/m128", "RM", "EVEX.512.66.0F38 21"],
  ["vpmovsxwd zmm, ymm/m256", "RM", "EVEX.512.66.0F38 23"],
  ["vpmovzxbd zmm, xmm/m128", "RM", "EVEX.512.66.0F38 31"],
  ["vpmovzxwd zmm, ymm/m256", "RM", "EVEX.512.66.0F38 33"],
  ["vpmovdb xmm, zmm", "MR", "EVEX.512.F3.0F38 31"],
  ["vpmovdw ymm, zmm", "MR", "EVEX.512.F3.0F38 33"],
  ["vcvtph2ps zmm, ymm/m256", "RM", "EVEX.512.66.0F38 13"],
  ["vcvtps2ph ymm, zmm, uimm8", "MRI", "EVEX.512.66.0F3A 1D"],
  ["vcvtdq2ps zmm, zmm/m512/m32bcst", "RM", "EVEX.512.NP.0F 5B"],
  ["vcvtps2dq zmm, zmm/m512/m32bcst", "RM", "EVEX.512.66.0F 5B"],

  ["vaddps zmm, zmm, zmm/m512/m32bcst", "RVM", "EVEX.512.NP.0F 58"],
  ["vmulps zmm, zmm, zmm/m512/m32bcst", "RVM", "EVEX.512.NP.0F 59"],
  ["vsubps zmm, zmm, zmm/m512/m32bcst", "RVM", "EVEX.512.NP.0F 5C"],
  ["vminps zmm, zmm, zmm/m512/m32bcst", "RVM", "EVEX.512.NP.0F 5D"],
  ["vdivps zmm, zmm, zmm/m512/m32bcst", "RVM", "EVEX.512.NP.0F 5E"],
  ["vmaxps zmm, zmm, zmm/m512/m32bcst", "RVM", "EVEX.512.NP.0F 5F"],
  ["vsqrtps zmm, zmm/m512/m32bcst", "RM", "EVEX.512.NP.0F 51"],
  ["vrndscaleps zmm, zmm/m512/m32bcst, uimm8", "RMI", "EVEX.512.66.0F3A 08"],
  ["vcmpps k, zmm, zmm/m512/m32bcst, uimm8", "RVMI", "EVEX.512.NP.0F C2"],
  ["vfmadd132ps zmm, zmm, zmm/m512/m32bcst", "RVM", "EVEX.512.66.0F38 98"],
  ["vfmadd213ps zmm, zmm, zmm/m512/m32bcst", "RVM", "EVEX.512.66.0F38 A8"],
  ["vfmadd231ps zmm, zmm, zmm/m512/m32bcst", "RVM", "EVEX.512.66.0F38 B8"],

  ["vpaddd zmm, zmm, zmm/m512/m32bcst", "RVM", "EVEX.512.66.0F FE"],
  ["vpaddw zmm, zmm, zmm/m512", "RVM", "EVEX.512.66.0F FD"],
  ["vpsubd zmm, zmm, zmm/m512/m32bcst", "RVM", "EVEX.512.66.0F FA"],
  ["vpmulld zmm, zmm, zmm/m512/m32bcst", "RVM", "EVEX.512.66.0F38 40"],
  ["vpminsd zmm, zmm, zmm/m512/m32bcst", "RVM", "EVEX.512.66.0F38 39"],
  ["vpmaxsd zmm, zmm, zmm/m512/m32bcst", "RVM", "EVEX.512.66.0F38 3D"],
  ["vpabsd zmm, zmm/m512/m32bcst", "RM", "EVEX.512.66.0F38 1E"],
  ["vpcmpeqd k, zmm, zmm/m512/m32bcst", "RVM", "EVEX.512.66.0F 76"],
  ["vpcmpgtd k, zmm, zmm/m512/m32bcst", "RVM", "EVEX.512.66.0F 66"],
  ["vpmaddwd zmm, zmm, zmm/m512", "RVM", "EVEX.512.66.0F F5"],
  ["vpmaddubsw zmm, zmm, zmm/m512", "RVM", "EVEX.512.66.0F38 04"],
  ["vpdpbusd zmm, zmm, zmm/m512/m32bcst", "RVM", "EVEX.512.66.0F38 50"],
  ["vpandd zmm, zmm, zmm/m512/m32bcst", "RVM", "EVEX.512.66.0F DB"],
  ["vpord zmm, zmm, zmm/m512/m32bcst", "RVM", "EVEX.512.66.0F EB"],
  ["vpxord zmm, zmm, zmm/m512/m32bcst", "RVM", "EVEX.512.66.0F EF"],
  ["vpternlogd zmm, zmm, zmm/m512/m32bcst, uimm8", "RVMI", "EVEX.512.66.0F3A 25"],
  ["vpslld zmm, zmm, uimm8", "VMI", "EVEX.512.66.0F 72 /6"],
  ["vpsrld zmm, zmm, uimm8", "VMI", "EVEX.512.66.0F 72 /2"],
  ["vpsrad zmm, zmm, uimm8", "VMI", "EVEX.512.66.0F 72 /4"],
  ["vpsllw zmm, zmm, uimm8", "VMI", "EVEX.512.66.0F 71 /6"],
  ["vpsraw zmm, zmm, uimm8", "VMI", "EVEX.512.66.0F 71 /4"],

  ["vpshufb zmm, zmm, zmm/m512", "RVM", "EVEX.512.66.0F38 00"],
  ["vpshufd zmm, zmm, uimm8", "RMI", "EVEX.512.66.0F 70"],
  ["vpermi2d zmm, zmm, zmm", "RVM", "EVEX.512.66.0F38 76"],
  ["vshufi32x4 zmm, zmm, zmm, uimm8", "RVMI", "EVEX.512.66.0F3A 43"],
  ["vpunpckldq zmm, zmm, zmm", "RVM", "EVEX.512.66.0F 62"],
  ["vpunpckhdq zmm, zmm, zmm", "RVM", "EVEX.512.66.0F 6A"],
  ["vpunpcklqdq zmm, zmm, zmm", "RVM", "EVEX.512.66.0F W 6C"],
  ["vpunpckhqdq zmm, zmm, zmm", "RVM", "EVEX.512.66.0F W 6D"],
];

/** For 64-bit lanes. None takes an embedded broadcast, which the assembler has only for 4 bytes. */
const LANES_64: readonly Row[] = [
  ["vbroadcastsd ymm, m64", "RM", "VEX.256.66.0F38 19"],
  ["vpmovsxdq ymm, xmm", "RM", "VEX.256.66.0F38 25"],
  ["vcvtps2pd ymm, xmm", "RM", "VEX.256.NP.0F 5A"],
  ["vcvtpd2ps xmm, ymm", "RM", "VEX.256.66.0F 5A"],
  ["vshufps ymm, ymm, ymm, uimm8", "RVMI", "VEX.256.NP.0F C6"],
  ["vaddpd ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F 58"],
  ["vmulpd ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F 59"],
  ["vsubpd ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F 5C"],
  ["vminpd ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F 5D"],
  ["vdivpd ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F 5E"],
  ["vmaxpd ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F 5F"],
  ["vfmadd132pd ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F38 W 98"],
  ["vfmadd213pd ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F38 W A8"],
  ["vfmadd231pd ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F38 W B8"],
  ["vpaddq ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F D4"],
  ["vpsubq ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F FB"],
  ["vpmuludq ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F F4"],
  ["vsqrtpd ymm, ymm/m256", "RM", "VEX.256.66.0F 51"],
  ["vroundpd ymm, ymm/m256, uimm8", "RMI", "VEX.256.66.0F3A 09"],
  ["vcmppd ymm, ymm, ymm/m256, uimm8", "RVMI", "VEX.256.66.0F C2"],
  ["vpcmpeqq ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F38 29"],
  ["vpcmpgtq ymm, ymm, ymm/m256", "RVM", "VEX.256.66.0F38 37"],
  ["vpsllq ymm, ymm, uimm8", "VMI", "VEX.256.66.0F 73 /6"],
  ["vpsrlq ymm, ymm, uimm8", "VMI", "VEX.256.66.0F 73 /2"],

  ["vpmovm2q zmm, k", "RM", "EVEX.512.F3.0F38 W 38"],
  ["vbroadcastsd zmm, m64", "RM", "EVEX.512.66.0F38 W 19"],
  ["vpmovsxdq zmm, ymm", "RM", "EVEX.512.66.0F38 25"],
  ["vcvtps2pd zmm, ymm", "RM", "EVEX.512.NP.0F 5A"],
  ["vcvtpd2ps ymm, zmm", "RM", "EVEX.512.66.0F W 5A"],
  ["vshufps zmm, zmm, zmm, uimm8", "RVMI", "EVEX.512.NP.0F C6"],
  ["vpermq zmm, zmm, uimm8", "RMI", "EVEX.512.66.0F3A W 00"],
  ["vaddpd zmm, zmm, zmm/m512", "RVM", "EVEX.512.66.0F W 58"],
  ["vmulpd zmm, zmm, zmm/m512", "RVM", "EVEX.512.66.0F W 59"],
  ["vsubpd zmm, zmm, zmm/m512", "RVM", "EVEX.512.66.0F W 5C"],
  ["vminpd zmm, zmm, zmm/m512", "RVM", "EVEX.512.66.0F W 5D"],
  ["vdivpd zmm, zmm, zmm/m512", "RVM", "EVEX.512.66.0F W 5E"],
  ["vmaxpd zmm, zmm, zmm/m512", "RVM", "EVEX.512.66.0F W 5F"],
  ["vfmadd132pd zmm, zmm, zmm/m512", "RVM", "EVEX.512.66.0F38 W 98"],
  ["vfmadd213pd zmm, zmm, zmm/m512", "RVM", "EVEX.512.66.0F38 W A8"],
  ["vfmadd231pd zmm, zmm, zmm/m512", "RVM", "EVEX.512.66.0F38 W B8"],
  ["vpaddq zmm, zmm, zmm/m512", "RVM", "EVEX.512.66.0F W D4"],
  ["vpsubq zmm, zmm, zmm/m512", "RVM", "EVEX.512.66.0F W FB"],
  ["vpmuludq zmm, zmm, zmm/m512", "RVM", "EVEX.512.66.0F W F4"],
  ["vsqrtpd zmm, zmm/m512", "RM", "EVEX.512.66.0F W 51"],
  ["vrndscalepd zmm, zmm/m512, uimm8", "RMI", "EVEX.512.66.0F3A W 09"],
  ["vcmppd k, zmm, zmm/m512, uimm8", "RVMI", "EVEX.512.66.0F W C2"],
  ["vpcmpeqq k, zmm, zmm/m512", "RVM", "EVEX.512.66.0F38 W 29"],
  ["vpcmpgtq k, zmm, zmm/m512", "RVM", "EVEX.512.66.0F38 W 37"],
  ["vpsllq zmm, zmm, uimm8", "VMI", "EVEX.512.66.0F W 73 /6"],
  ["vpsrlq zmm, zmm, uimm8", "VMI", "EVEX.512.66.0F W 73 /2"],
];

/** The fields of a VEX or EVEX prefix that the form fixes. */
export interface Vex {
  readonly isEvex: boolean;
  readonly length: number;
  readonly prefix: number;
  readonly map: number;
}

/** One bit for each kind of operand. `m` stands for memory of any size. */
export const KIND = {
  r64: 1,
  r32: 2,
  xmm: 4,
  ymm: 8,
  m: 16,
  vm32y: 32,
  uimm8: 64,
  imm8: 128,
  imm32: 256,
  imm64: 512,
  rel8: 1024,
  rel32: 2048,
  zmm: 4096,
  k: 8192,
  m32bcst: 16384,
  vm32z: 32768,
} as const;

export interface Form {
  readonly mnemonic: string;
  /** For each operand, the kinds that it may be. */
  readonly operands: readonly (readonly string[])[];
  /** The same, as bits of `KIND`. */
  readonly accepts: readonly number[];
  readonly encodings: string;
  /** Which operand is encoded in each field; -1 for none. */
  readonly at: Readonly<Record<"R" | "M" | "V" | "O" | "S", number>>;
  readonly vex: Vex | undefined;
  /** The bytes of its memory operand, unless that is broadcast. EVEX counts a one-byte displacement in these. */
  readonly memoryBytes: number;
  /** REX.W, VEX.W or EVEX.W. */
  readonly wide: boolean;
  readonly opcode: readonly number[];
  /** What ModRM.reg holds where no operand does. */
  readonly extension: number;
}

function parseVex(text: string): Vex {
  const [encoding, length, prefix, map] = text.split(".");
  return {
    isEvex: encoding === "EVEX",
    length: ["128", "256", "512"].indexOf(length),
    prefix: ["NP", "66", "F3", "F2"].indexOf(prefix),
    map: ["0F", "0F38", "0F3A"].indexOf(map) + 1,
  };
}

function addKind(bits: number, kind: string): number {
  return bits | (KIND[kind as keyof typeof KIND] ?? KIND.m);
}

function parse([syntax, encodings, opcode]: Row): Form {
  const [mnemonic, ...operands] = syntax.split(/,? /);
  const parts = opcode.split(" ");
  const kinds = operands.map((operand) => operand.split("/"));
  const at = (field: string): number => encodings.indexOf(field);
  return {
    mnemonic,
    operands: kinds,
    accepts: kinds.map((each) => each.reduce(addKind, 0)),
    encodings,
    at: { R: at("R"), M: at("M"), V: at("V"), O: at("O"), S: at("S") },
    vex: parts[0].includes("VEX") ? parseVex(parts[0]) : undefined,
    memoryBytes: Number(/[ /]v?m(\d+)/.exec(syntax)?.[1] ?? 8) / 8,
    wide: parts.includes("W"),
    opcode: parts.filter((part) => /^[0-9A-F]{2}$/.test(part)).map((part) => Number.parseInt(part, 16)),
    extension: Number(opcode.split("/")[1] ?? 0),
  };
}

export const ROWS: readonly Row[] = [...GENERAL, ...VECTOR, ...AVX512, ...LANES_64];

const parsed = new Map<string, readonly Form[]>();

/** Parsed on first use, since the whole table would add a millisecond to every start. */
export function formsOf(mnemonic: string): readonly Form[] {
  let forms = parsed.get(mnemonic);
  if (forms === undefined) {
    const prefix = `${mnemonic} `;
    forms = ROWS.filter((row) => row[0] === mnemonic || row[0].startsWith(prefix)).map(parse);
    parsed.set(mnemonic, forms);
  }
  return forms;
}
