# The attention kernels, one line each. Makefile.cubin defines `variant`, `variant_for` and
# `spare_on`.

# Bytes that a variant may spill, on the target where it spills most. The compiler works out the
# addresses of a tile's output ahead of the main loop, and these kernels have no registers to keep
# them in.
TIGHT := ALLOWED_STACK_BYTES=128
FULL := ALLOWED_STACK_BYTES=256
CROWDED := ALLOWED_STACK_BYTES=400

# combine(role, options, whether requests may share pages). They spill only over shared prefixes.
combine = $(call variant,attention_$1,attention/decode/combine.cu,\
  ROLE=$1 OPTIONS=$2_OPTIONS MAY_SHARE=$3 $(FULL))

$(call combine,combine,NO,1)
$(call combine,common_combine,COMMON,0)
$(call combine,shared_common_combine,COMMON,1)
$(call combine,options_combine,ANY,0)
$(call combine,shared_options_combine,ANY,1)
$(call variant,attention_append_schedule,attention/append/schedule.cu)
$(call variant,attention_append_combine,attention/append/combine.cu)
$(call variant,attention_latent_combine,attention/latent/combine.cu)

# Each of these makes a variant for fp16 queries and one for bf16. A cache of T has their format.
cache_of = $(patsubst T,$(format),$1)
for_formats = $(foreach format,fp16 bf16,$(call $1,$(call cache_of,$2),$3,$4,$5,$6))

# decode(cache format, largest head dim, rows per block, more macros)
decode = $(call for_formats,decode_variant,$1,$2,$3,$4)
decode_variant = $(call variant,attention_decode_$(format)_kv$1_d$2_h$3,attention/decode/decode.cu,\
  QUERY_FORMAT=$(format) CACHE_FORMAT=$1 HEAD_DIM=$2 TILE_ROWS=$3 $4)

$(foreach cache,T int8 e4m3,\
  $(call decode,$(cache),64,8,$(TIGHT))\
  $(call decode,$(cache),64,16,$(FULL))\
  $(call decode,$(cache),128,8,$(TIGHT))\
  $(call decode,$(cache),128,16,$(FULL))\
  $(call decode,$(cache),256,8,$(FULL))\
  $(call decode,$(cache),256,16,$(CROWDED))\
  $(call decode,$(cache),512,8,$(CROWDED)))

$(call decode,int4,128,8,$(FULL))
$(call decode,int4,128,16,$(FULL))
$(call decode,int4,256,8,$(FULL))
$(call decode,int4,256,16,$(CROWDED))

# append(cache format, largest head dims of K and V, rows per block, more macros)
append = $(call for_formats,append_variant,$1,$2,$3,$4,$5)
append_variant = $(call variant,attention_append_$(format)_kv$1_d$2x$3_r$4,\
  attention/append/portable.cu,\
  QUERY_FORMAT=$(format) CACHE_FORMAT=$1 HEAD_DIM=$2 HEAD_DIM_V=$3 TILE_ROWS=$4 $5)

$(call append,T,64,64,64,$(TIGHT))
$(call append,T,192,128,64,$(TIGHT))

$(foreach cache,T int8 e4m3 int4,\
  $(call append,$(cache),64,64,128,$(FULL))\
  $(call append,$(cache),128,128,64,$(TIGHT))\
  $(call append,$(cache),128,128,128,$(FULL))\
  $(call append,$(cache),256,256,64,$(TIGHT)))

$(foreach cache,T int8 e4m3,$(call append,$(cache),512,512,64,$(TIGHT)))
$(foreach cache,T e4m3,$(call append,$(cache),576,576,64,$(TIGHT)))

# hopper(cache format, largest head dims of K and V)
hopper = $(call for_formats,hopper_variant,$1,$2,$3)
hopper_variant = $(call variant_for,90a,attention_append_$(format)_kv$1_d$2x$3_wgmma,\
  attention/append/sm90.cu,QUERY_FORMAT=$(format) CACHE_FORMAT=$1 HEAD_DIM=$2 HEAD_DIM_V=$3\
  $(if $(filter 320,$2),$(CROWDED),$(if $(filter 256 512,$2),$(FULL),$(TIGHT))))

$(call hopper,T,192,128)
$(foreach dim,80 96 160 192 320,$(call hopper,T,$(dim),$(dim)))
$(foreach cache,T int8 e4m3,$(foreach dim,64 128 256 512,$(call hopper,$(cache),$(dim),$(dim))))

# Hopper has its own kernel wherever these serve, and a wider portable one for a call that asks.
$(call spare_on,90a,$(foreach tile,d64x64_r64 d64x64_r128 d128x128_r128 d192x128_r64,\
  $(filter attention_append_%_$(tile),$(LISTED)))\
  $(foreach format,fp16 bf16,attention_append_$(format)_kv$(format)_d512x512_r64))

# fine(cache format, largest head dim): for scales of channels or tokens, and for int4
fine_variant = $(call variant_for,90a,attention_append_$(format)_kv$1_d$2x$2_fine_wgmma,\
  attention/append/sm90.cu,\
  QUERY_FORMAT=$(format) CACHE_FORMAT=$1 HEAD_DIM=$2 HEAD_DIM_V=$2 FINE_SCALES=1 $(FULL))

$(foreach cache,int8 e4m3 int4,$(foreach dim,64 128,$(call for_formats,fine_variant,$(cache),$(dim))))

# latent(cache format, _token for a scale for each token)
latent_name = attention_latent_$(format)_kv$1_d576x512$2
latent_macros = QUERY_FORMAT=$(format) CACHE_FORMAT=$1 $(if $2,FINE_SCALES=1)
latent = $(call for_formats,latent_variants,$1,$2)
latent_variants = $(foreach rows,16 $(if $(filter e4m3,$1),32),\
    $(call variant,$(latent_name)_r$(rows),attention/latent/portable.cu,\
      $(latent_macros) TILE_ROWS=$(rows) $(TIGHT)))\
  $(call variant_for,90a,$(latent_name)_wgmma,attention/latent/sm90.cu,$(latent_macros) $(FULL))

$(call latent,T)
$(call latent,e4m3)
$(call latent,e4m3,_token)

# Sparse attention. Only bf16 has FP8 rows, so only it gets all tiles.
$(call variant,attention_lists,attention/sparse/lists.cu)
sparse_macros = QUERY_FORMAT=$1 CACHE_FORMAT=$1 SPARSE_ROWS=1
sparse = $(call variant,attention_sparse_latent_$1_r$2,attention/latent/portable.cu,\
  $(sparse_macros) TILE_ROWS=$2 $(FULL))

$(call sparse,fp16,16)
$(call sparse,bf16,16)
$(call sparse,bf16,32)
$(call variant_for,90a,attention_sparse_latent_bf16_wgmma,attention/latent/sm90.cu,\
  $(call sparse_macros,bf16) $(FULL))
