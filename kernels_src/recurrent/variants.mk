# Linear attention and its convolution. Makefile.cubin defines `variant` and `variant_for`.

CHANNEL_DECAY.head := 0
CHANNEL_DECAY.channel := 1
# scan_variant(format, decay, head dim, warps). What it spills is used only between its loops.
scan_variant = $(call variant,linear_attention_scan_$1_$2_d$3_w$4,recurrent/scan.cu,\
  FORMAT=$1 CHANNEL_DECAY=$(CHANNEL_DECAY.$2) HEAD_DIM=$3 WARPS=$4 ALLOWED_STACK_BYTES=96)

$(foreach format,fp16 bf16,\
  $(call variant,causal_conv_$(format),recurrent/conv.cu,FORMAT=$(format))\
  $(call variant_for,90a,linear_attention_fused_$(format),recurrent/fused.cu,FORMAT=$(format) ALLOWED_STACK_BYTES=96)\
  $(foreach dim,128 256,\
    $(call variant,linear_attention_step_$(format)_d$(dim),recurrent/step.cu,FORMAT=$(format) HEAD_DIM=$(dim) ALLOWED_STACK_BYTES=32))\
  $(foreach decay,head channel,\
    $(call variant,linear_attention_prepare_$(format)_$(decay),recurrent/prepare.cu,\
      FORMAT=$(format) CHANNEL_DECAY=$(CHANNEL_DECAY.$(decay)) ALLOWED_STACK_BYTES=96)\
    $(foreach dim,128 256,$(call scan_variant,$(format),$(decay),$(dim),4))))
$(foreach decay,head channel,$(call scan_variant,bf16,$(decay),128,8))
$(call variant,linear_attention_link,recurrent/link.cu,)
