# The attention kernels, one line each. Makefile.cubin defines `variant`.

$(call variant,attention_combine,attention/combine.cu)

# decode(query format, cache format, largest head dim, query heads per block, more macros)
decode = $(call variant,attention_decode_$1_kv$2_d$3_h$4,attention/decode.cu,\
  QUERY_FORMAT=$1 CACHE_FORMAT=$2 HEAD_DIM=$3 TILE_HEADS=$4 $5)

# The widest tiles keep 192 registers of queries and sums, and on some targets spill a few others.
TIGHT := ALLOWED_STACK_BYTES=32
CROWDED := ALLOWED_STACK_BYTES=128

$(call decode,fp16,fp16,64,8)
$(call decode,fp16,fp16,64,16)
$(call decode,fp16,fp16,128,8)
$(call decode,fp16,fp16,128,16,$(TIGHT))
$(call decode,fp16,fp16,256,8)
$(call decode,fp16,fp16,256,16,$(CROWDED))
$(call decode,fp16,fp16,512,8,$(CROWDED))

$(call decode,fp16,int8,64,8)
$(call decode,fp16,int8,64,16)
$(call decode,fp16,int8,128,8)
$(call decode,fp16,int8,128,16,$(TIGHT))
$(call decode,fp16,int8,256,8)
$(call decode,fp16,int8,256,16,$(CROWDED))
$(call decode,fp16,int8,512,8,$(CROWDED))

$(call decode,fp16,e4m3,64,8)
$(call decode,fp16,e4m3,64,16)
$(call decode,fp16,e4m3,128,8)
$(call decode,fp16,e4m3,128,16,$(TIGHT))
$(call decode,fp16,e4m3,256,8)
$(call decode,fp16,e4m3,256,16,$(CROWDED))
$(call decode,fp16,e4m3,512,8,$(CROWDED))

$(call decode,bf16,bf16,64,8)
$(call decode,bf16,bf16,64,16)
$(call decode,bf16,bf16,128,8)
$(call decode,bf16,bf16,128,16,$(TIGHT))
$(call decode,bf16,bf16,256,8)
$(call decode,bf16,bf16,256,16,$(CROWDED))
$(call decode,bf16,bf16,512,8,$(CROWDED))

$(call decode,bf16,int8,64,8)
$(call decode,bf16,int8,64,16)
$(call decode,bf16,int8,128,8)
$(call decode,bf16,int8,128,16,$(TIGHT))
$(call decode,bf16,int8,256,8)
$(call decode,bf16,int8,256,16,$(CROWDED))
$(call decode,bf16,int8,512,8,$(CROWDED))

$(call decode,bf16,e4m3,64,8)
$(call decode,bf16,e4m3,64,16)
$(call decode,bf16,e4m3,128,8)
$(call decode,bf16,e4m3,128,16,$(TIGHT))
$(call decode,bf16,e4m3,256,8)
$(call decode,bf16,e4m3,256,16,$(CROWDED))
$(call decode,bf16,e4m3,512,8,$(CROWDED))
