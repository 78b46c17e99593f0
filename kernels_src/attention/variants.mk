# The attention kernels, one line each. Makefile.cubin defines `variant` and `variant_for`.

$(call variant,attention_combine,attention/decode/combine.cu,HAS_OPTIONS=0)
$(call variant,attention_options_combine,attention/decode/combine.cu,HAS_OPTIONS=1)
$(call variant,attention_append_schedule,attention/append/schedule.cu)
$(call variant,attention_append_combine,attention/append/combine.cu)
$(call variant,attention_latent_combine,attention/latent/combine.cu)

# decode(query format, cache format, largest head dim, rows per block, more macros)
decode = $(call variant,attention_decode_$1_kv$2_d$3_h$4,attention/decode/decode.cu,\
  QUERY_FORMAT=$1 CACHE_FORMAT=$2 HEAD_DIM=$3 TILE_ROWS=$4 $5)

# The widest tiles keep up to 192 registers of queries, scores and sums, and spill others on some
# targets.
TIGHT := ALLOWED_STACK_BYTES=32
FULL := ALLOWED_STACK_BYTES=128
CROWDED := ALLOWED_STACK_BYTES=256

$(call decode,fp16,fp16,64,8)
$(call decode,fp16,fp16,64,16)
$(call decode,fp16,fp16,128,8)
$(call decode,fp16,fp16,128,16,$(TIGHT))
$(call decode,fp16,fp16,256,8)
$(call decode,fp16,fp16,256,16,$(CROWDED))
$(call decode,fp16,fp16,512,8,$(FULL))

$(call decode,fp16,int8,64,8)
$(call decode,fp16,int8,64,16)
$(call decode,fp16,int8,128,8)
$(call decode,fp16,int8,128,16,$(TIGHT))
$(call decode,fp16,int8,256,8,$(TIGHT))
$(call decode,fp16,int8,256,16,$(CROWDED))
$(call decode,fp16,int8,512,8,$(FULL))

$(call decode,fp16,e4m3,64,8)
$(call decode,fp16,e4m3,64,16)
$(call decode,fp16,e4m3,128,8)
$(call decode,fp16,e4m3,128,16,$(TIGHT))
$(call decode,fp16,e4m3,256,8,$(TIGHT))
$(call decode,fp16,e4m3,256,16,$(CROWDED))
$(call decode,fp16,e4m3,512,8,$(FULL))

$(call decode,bf16,bf16,64,8)
$(call decode,bf16,bf16,64,16)
$(call decode,bf16,bf16,128,8)
$(call decode,bf16,bf16,128,16,$(TIGHT))
$(call decode,bf16,bf16,256,8)
$(call decode,bf16,bf16,256,16,$(CROWDED))
$(call decode,bf16,bf16,512,8,$(FULL))

$(call decode,bf16,int8,64,8)
$(call decode,bf16,int8,64,16,$(TIGHT))
$(call decode,bf16,int8,128,8,$(TIGHT))
$(call decode,bf16,int8,128,16,$(TIGHT))
$(call decode,bf16,int8,256,8,$(TIGHT))
$(call decode,bf16,int8,256,16,$(CROWDED))
$(call decode,bf16,int8,512,8,$(CROWDED))

$(call decode,bf16,e4m3,64,8)
$(call decode,bf16,e4m3,64,16,$(TIGHT))
$(call decode,bf16,e4m3,128,8,$(TIGHT))
$(call decode,bf16,e4m3,128,16,$(TIGHT))
$(call decode,bf16,e4m3,256,8,$(TIGHT))
$(call decode,bf16,e4m3,256,16,$(CROWDED))
$(call decode,bf16,e4m3,512,8,$(CROWDED))

$(call decode,fp16,int4,128,8,$(FULL))
$(call decode,fp16,int4,128,16,$(FULL))
$(call decode,fp16,int4,256,8,$(FULL))
$(call decode,fp16,int4,256,16,ALLOWED_STACK_BYTES=384)

$(call decode,bf16,int4,128,8,$(FULL))
$(call decode,bf16,int4,128,16,$(FULL))
$(call decode,bf16,int4,256,8,$(FULL))
$(call decode,bf16,int4,256,16,$(CROWDED))

# append(query format, cache format, largest head dims of K and V, rows per block, more macros)
append = $(call variant,attention_append_$1_kv$2_d$3x$4_r$5,attention/append/portable.cu,\
  QUERY_FORMAT=$1 CACHE_FORMAT=$2 HEAD_DIM=$3 HEAD_DIM_V=$4 TILE_ROWS=$5 $6)

$(call append,fp16,fp16,64,64,64)
$(call append,fp16,fp16,64,64,128,$(FULL))
$(call append,fp16,fp16,128,128,64,$(TIGHT))
$(call append,fp16,fp16,128,128,128,$(FULL))
$(call append,fp16,fp16,192,128,64)
$(call append,fp16,fp16,256,256,64)
$(call append,fp16,fp16,512,512,64)
$(call append,fp16,fp16,576,576,64)

$(call append,fp16,int8,64,64,128,$(TIGHT))
$(call append,fp16,int8,128,128,64)
$(call append,fp16,int8,128,128,128,$(TIGHT))
$(call append,fp16,int8,256,256,64,$(TIGHT))
$(call append,fp16,int8,512,512,64)

$(call append,fp16,e4m3,64,64,128,$(TIGHT))
$(call append,fp16,e4m3,128,128,64)
$(call append,fp16,e4m3,128,128,128,$(TIGHT))
$(call append,fp16,e4m3,256,256,64,$(TIGHT))
$(call append,fp16,e4m3,512,512,64)
$(call append,fp16,e4m3,576,576,64)

$(call append,fp16,int4,64,64,128,$(FULL))
$(call append,fp16,int4,128,128,64)
$(call append,fp16,int4,128,128,128,$(FULL))
$(call append,fp16,int4,256,256,64,$(TIGHT))

$(call append,bf16,bf16,64,64,64)
$(call append,bf16,bf16,64,64,128,$(FULL))
$(call append,bf16,bf16,128,128,64,$(TIGHT))
$(call append,bf16,bf16,128,128,128,$(FULL))
$(call append,bf16,bf16,192,128,64)
$(call append,bf16,bf16,256,256,64)
$(call append,bf16,bf16,512,512,64)
$(call append,bf16,bf16,576,576,64)

$(call append,bf16,int8,64,64,128,$(TIGHT))
$(call append,bf16,int8,128,128,64)
$(call append,bf16,int8,128,128,128,$(TIGHT))
$(call append,bf16,int8,256,256,64,$(TIGHT))
$(call append,bf16,int8,512,512,64)

$(call append,bf16,e4m3,64,64,128,$(TIGHT))
$(call append,bf16,e4m3,128,128,64)
$(call append,bf16,e4m3,128,128,128,$(TIGHT))
$(call append,bf16,e4m3,256,256,64,$(TIGHT))
$(call append,bf16,e4m3,512,512,64)
$(call append,bf16,e4m3,576,576,64)

$(call append,bf16,int4,64,64,128,$(FULL))
$(call append,bf16,int4,128,128,64)
$(call append,bf16,int4,128,128,128,$(FULL))
$(call append,bf16,int4,256,256,64)

# hopper(query format, cache format, largest head dims of K and V)
hopper = $(call variant_for,90a,attention_append_$1_kv$2_d$3x$4_wgmma,attention/append/hopper.cu,\
  QUERY_FORMAT=$1 CACHE_FORMAT=$2 HEAD_DIM=$3 HEAD_DIM_V=$4\
  $(if $(filter 512,$3),$(FULL),$(if $(filter $1,$2),,$(TIGHT))))

$(foreach format,fp16 bf16,\
  $(call hopper,$(format),$(format),192,128)\
  $(foreach cache,$(format) int8 e4m3,\
    $(foreach dim,64 128 256 512,$(call hopper,$(format),$(cache),$(dim),$(dim)))))

# latent(query format, cache format, rows per block, more macros)
latent = $(call variant,attention_latent_$1_kv$2_d576x512_r$3,attention/latent/portable.cu,\
  QUERY_FORMAT=$1 CACHE_FORMAT=$2 TILE_ROWS=$3 $4)

$(call latent,fp16,fp16,16,$(TIGHT))
$(call latent,fp16,fp16,32,$(TIGHT))
$(call latent,fp16,e4m3,16,$(TIGHT))
$(call latent,fp16,e4m3,32,$(TIGHT))
$(call latent,bf16,bf16,16,$(TIGHT))
$(call latent,bf16,bf16,32,$(TIGHT))
$(call latent,bf16,e4m3,16,$(TIGHT))
$(call latent,bf16,e4m3,32,$(TIGHT))

# latent_hopper(query format, cache format)
latent_hopper = $(call variant_for,90a,attention_latent_$1_kv$2_d576x512_wgmma,\
  attention/latent/hopper.cu,QUERY_FORMAT=$1 CACHE_FORMAT=$2 $(CROWDED))

$(call latent_hopper,fp16,fp16)
$(call latent_hopper,fp16,e4m3)
$(call latent_hopper,bf16,bf16)
$(call latent_hopper,bf16,e4m3)
