# The packing of weights. Makefile.cubin defines `variant`.

$(call variant,pack_order,pack/order.cu)

# pack(codes, format of the activations)
pack = $(call variant,pack_$1_$2,pack/pack.cu,CODES=$1 FORMAT=$2)

$(foreach codes,int4 int8 fp4 mxfp8,$(foreach format,fp16 bf16,$(call pack,$(codes),$(format))))
