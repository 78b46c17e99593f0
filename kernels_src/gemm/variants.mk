# The GEMM kernels. Makefile.cubin defines `variant`, `variant_for` and `spare_on`.

# For variants that fill their registers, and spill a few values on some target.
BRIM := ALLOWED_STACK_BYTES=48

$(call variant,gemm_prepare,gemm/prepare.cu)
$(call variant,gemm_permute,gemm/prepare.cu,STAGED=1)
$(call variant,gemm_combine,gemm/combine.cu)

# Packed weights. Each takes the codes, the activations' format and the tokens of a tile.
# Three of the Hopper kernel's stages of 8-bit codes with 256 tokens would not fit an SM.
packed_narrow = $(call variant,gemm_narrow_$1_$2_m$3n$4,gemm/packed/narrow.cu,\
  CODES=$1 FORMAT=$2 TOKENS=$3 STRIPS=$(if $(filter 16,$4),1,2) $(BRIM))
packed_tiled = $(call variant,gemm_tiled_$1_$2_m$3,gemm/packed/tiled.cu,CODES=$1 FORMAT=$2 TOKENS=$3)
packed_hopper = $(call variant_for,90a,gemm_hopper_$1_$2_m$3,gemm/packed/sm90.cu,\
  CODES=$1 FORMAT=$2 COLUMNS=$3 GROUPS=2 SLABS=1 BLOCKS=1\
  $(if $(filter %_128 int8_192 %_208 %_224 %_256,$1_$3),$(BRIM)))

$(foreach format,fp16 bf16,\
  $(call variant_for,90a,gemm_hopper_int4_$(format)_m64n64,gemm/packed/sm90.cu,\
    CODES=int4 FORMAT=$(format) COLUMNS=64 GROUPS=1 SLABS=1 BLOCKS=2)\
  $(foreach codes,int4 int8 fp4 mxfp8,\
    $(call packed_narrow,$(codes),$(format),8,16)\
    $(if $(filter %8,$(codes)),,$(call packed_narrow,$(codes),$(format),8,32))\
    $(call packed_narrow,$(codes),$(format),16,16)\
    $(call packed_narrow,$(codes),$(format),16,32)\
    $(foreach tokens,32 64,$(call packed_tiled,$(codes),$(format),$(tokens)))\
    $(foreach tokens,32 64 96 128 160 192 $(if $(filter int8,$(codes)),208 224) $(if $(filter %8,$(codes)),,256),\
      $(call packed_hopper,$(codes),$(format),$(tokens)))))

# Integers in groups of 16 are rare. The narrow kernels serve them, and a few tiles of their own.
small_groups = CODES=$1 FORMAT=$2 SMALL_GROUPS=1
$(foreach format,fp16 bf16,$(foreach codes,int4 int8,\
  $(call variant,gemm_tiled_$(codes)_$(format)_g16_m64,gemm/packed/tiled.cu,\
    $(call small_groups,$(codes),$(format)) TOKENS=64)\
  $(if $(filter int4,$(codes)),$(call variant_for,90a,gemm_hopper_int4_$(format)_g16_m64n64,\
    gemm/packed/sm90.cu,$(call small_groups,int4,$(format)) COLUMNS=64 GROUPS=1 SLABS=1 BLOCKS=2))\
  $(foreach tokens,64 $(if $(filter int4,$(codes)),128 208,192),\
    $(call variant_for,90a,gemm_hopper_$(codes)_$(format)_g16_m$(tokens),gemm/packed/sm90.cu,\
      $(call small_groups,$(codes),$(format)) COLUMNS=$(tokens) GROUPS=2 SLABS=1 BLOCKS=1\
      $(if $(filter 192,$(tokens)),$(BRIM))))))

# e4m3 weights. The first two take the activations' format.
fp8_narrow = $(call variant,gemm_narrow_e4m3_$1_m$2n16,gemm/fp8/narrow.cu,FORMAT=$1 TOKENS=$2)
fp8_tiled = $(call variant,gemm_tiled_e4m3_$1_m$2,gemm/fp8/tiled.cu,FORMAT=$1 TOKENS=$2 $(BRIM))
fp8_hopper = $(call variant_for,90a,gemm_hopper_e4m3_e4m3_$1,gemm/fp8/sm90.cu,$2)

$(foreach format,e4m3 fp16 bf16,\
  $(foreach tokens,8 16,$(call fp8_narrow,$(format),$(tokens)))\
  $(foreach tokens,32 64,$(call fp8_tiled,$(format),$(tokens))))

$(call fp8_hopper,m16n64,COLUMNS=16 GROUPS=1 SLABS=1 BLOCKS=2)
$(call fp8_hopper,m32n64,COLUMNS=32 GROUPS=1 SLABS=1 BLOCKS=2)
$(call fp8_hopper,m64n32,TOKEN_ROWS=1 COLUMNS=32 GROUPS=1 SLABS=1 BLOCKS=1)
$(call fp8_hopper,m64n64,TOKEN_ROWS=1 COLUMNS=64 GROUPS=1 SLABS=1 BLOCKS=1)
$(call fp8_hopper,m64n96,TOKEN_ROWS=1 COLUMNS=96 GROUPS=1 SLABS=1 BLOCKS=1)
$(call fp8_hopper,m64n128,TOKEN_ROWS=1 COLUMNS=128 GROUPS=1 SLABS=1 BLOCKS=1)
$(call fp8_hopper,m128n96,TOKEN_ROWS=1 COLUMNS=96 GROUPS=2 SLABS=1 BLOCKS=1)
$(call fp8_hopper,m128n128,TOKEN_ROWS=1 COLUMNS=128 GROUPS=2 SLABS=1 BLOCKS=1)
$(call fp8_hopper,m192n96,TOKEN_ROWS=1 COLUMNS=96 GROUPS=3 SLABS=1 BLOCKS=1)
$(call fp8_hopper,m192n128,TOKEN_ROWS=1 COLUMNS=128 GROUPS=3 SLABS=1 BLOCKS=1 $(BRIM))
$(call fp8_hopper,m256n128,TOKEN_ROWS=1 COLUMNS=128 GROUPS=2 SLABS=2 BLOCKS=1)

# e4m3 weights and 16-bit activations. In fp16 the registers hold a tile's products too.
fp8_upcast = $(call variant_for,90a,gemm_hopper_e4m3_$1_m$2,gemm/fp8/upcast_sm90.cu,\
  FORMAT=$1 COLUMNS=$2 GROUPS=2 SLABS=1 BLOCKS=1)

$(foreach tokens,32 64 96 128 160,$(foreach format,fp16 bf16,$(call fp8_upcast,$(format),$(tokens))))
$(foreach tokens,192 224,$(call fp8_upcast,bf16,$(tokens)))

# Dense weights. Each takes the format, the tile's name and its macros.
dense_macros = FORMAT=$1 DENSE=$(if $(filter int8,$1),1,2)
dense = $(call variant,gemm_$1_$2_$2_$3,gemm/dense/$1.cu,$(call dense_macros,$2) $4)
dense_hopper = $(call variant_for,90a,gemm_hopper_$1_$1_$2,gemm/dense/sm90.cu,\
  $(call dense_macros,$1) SLABS=1 $3)

$(foreach format,fp16 bf16 int8,\
  $(call dense,narrow,$(format),m8n16,TOKENS=8 STRIPS=1)\
  $(call dense,narrow,$(format),m16n16,TOKENS=16 STRIPS=1)\
  $(foreach tokens,32 64,$(call dense,tiled,$(format),m$(tokens),TOKENS=$(tokens)))\
  $(foreach tokens,32 64,\
    $(call dense_hopper,$(format),m$(tokens)n64,COLUMNS=$(tokens) GROUPS=1 BLOCKS=2))\
  $(foreach tokens,64 128 192 256,\
    $(call dense_hopper,$(format),m$(tokens)n128,COLUMNS=$(tokens) GROUPS=2 BLOCKS=1)))
$(foreach format,fp16 bf16,\
  $(call dense,narrow,$(format),m16n32,TOKENS=16 STRIPS=2 $(BRIM))\
  $(call dense_hopper,$(format),m64n192,COLUMNS=64 GROUPS=3 BLOCKS=1))

# The same portable kernels, for a grouped GEMM. It takes the weights, the activations, their folder
# and its macros.
grouped = $(call variant,grouped_gemm_narrow_$1_$2_m8n16,gemm/$3/narrow.cu,\
    GROUPED=1 $4 TOKENS=8 STRIPS=1 $(BRIM))\
  $(foreach tokens,32 64,$(call variant,grouped_gemm_tiled_$1_$2_m$(tokens),gemm/$3/tiled.cu,\
    GROUPED=1 $4 TOKENS=$(tokens) $(BRIM)))

$(call variant,grouped_gemm_schedule,gemm/grouped/schedule.cu)
$(foreach format,fp16 bf16,\
  $(call grouped,$(format),$(format),dense,$(call dense_macros,$(format)))\
  $(foreach codes,int4 int8 fp4,$(call grouped,$(codes),$(format),packed,CODES=$(codes) FORMAT=$(format))))
$(foreach format,e4m3 fp16 bf16,$(call grouped,e4m3,$(format),fp8,FORMAT=$(format)))

# The same Hopper kernels. It takes the weights, the activations, the source, the tokens of a tile
# and its macros.
grouped_hopper = $(call variant_for,90a,grouped_gemm_hopper_$1_$2_m$4,gemm/$3.cu,\
  GROUPED=1 SLABS=1 $(if $(findstring GROUPS,$5),,COLUMNS=$4 GROUPS=2 BLOCKS=1) $5)

# An expert often has about a power of two of tokens, so a large tile has a few more.
$(foreach format,fp16 bf16,\
  $(call grouped_hopper,e4m3,$(format),fp8/upcast_sm90,32,FORMAT=$(format) COLUMNS=32 GROUPS=2 BLOCKS=2 $(BRIM))\
  $(call grouped_hopper,$(format),$(format),dense/sm90,144n192,\
    $(call dense_macros,$(format)) COLUMNS=144 GROUPS=3 BLOCKS=1 $(BRIM))\
  $(foreach tokens,64 144,\
    $(call grouped_hopper,e4m3,$(format),fp8/upcast_sm90,$(tokens),FORMAT=$(format))\
    $(call grouped_hopper,$(format),$(format),dense/sm90,$(tokens),$(call dense_macros,$(format)))))
$(foreach format,fp16 bf16,$(foreach codes,int4 int8 fp4,$(foreach tokens,32 96 144,\
  $(call grouped_hopper,$(codes),$(format),packed/sm90,$(tokens),\
    CODES=$(codes) FORMAT=$(format) $(BRIM)))))
$(call grouped_hopper,e4m3,e4m3,fp8/sm90,32,COLUMNS=32 GROUPS=1 BLOCKS=2)
$(call grouped_hopper,e4m3,e4m3,fp8/sm90,128,TOKEN_ROWS=1 COLUMNS=128 GROUPS=2 BLOCKS=1)

# On an H200, another kernel is faster than these GEMMs on every shape of the calibration. The
# grouped ones have the same loops.
$(call spare_on,90a,$(foreach format,fp16 bf16,gemm_narrow_$(format)_$(format)_m16n32\
  $(foreach codes,int4 int8 fp4 mxfp8,gemm_tiled_$(codes)_$(format)_m64)\
  $(foreach codes,int4 int8 fp4,grouped_gemm_tiled_$(codes)_$(format)_m64)))

# Blackwell's own tensor cores. It takes the operator, the weights, the activations, the tokens of a
# tile, the source and its macros.
tcgen05 = $(call variant_for,100a 103a,$1_tcgen05_$2_$3_m$4,gemm/blackwell/$5.cu,\
  $(if $(filter grouped_gemm,$1),GROUPED=1) TOKENS=$4 $6)

$(foreach op,gemm grouped_gemm,\
  $(foreach tokens,32 128,$(call tcgen05,$(op),e4m3,e4m3,$(tokens),fp8))\
  $(foreach format,fp16 bf16,\
    $(foreach tokens,32 128,\
      $(call tcgen05,$(op),$(format),$(format),$(tokens),dense,$(call dense_macros,$(format))))\
    $(call tcgen05,$(op),fp4,$(format),128,upcast,FORMAT=$(format))))

# These name the format for which the weights were packed.
$(foreach format,fp16 bf16,\
  $(foreach tokens,32 128,$(call tcgen05,gemm,nvfp4,$(format),$(tokens),nvfp4_sm100,FORMAT=$(format)))\
  $(call variant_for,120a 120f 121a 121f,gemm_scaled_nvfp4_$(format)_m64,\
    gemm/blackwell/nvfp4_sm120.cu,FORMAT=$(format) TOKENS=64))
