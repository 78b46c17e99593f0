# The cache write. Makefile.cubin defines `variant`.

# write(format, largest head dim)
write = $(call variant,cache_write_$1_d$2,cache_write/write.cu,FORMAT=$1 HEAD_DIM=$2)

$(call write,fp16,256)
$(call write,fp16,512)
$(call write,fp16,576)
$(call write,bf16,256)
$(call write,bf16,512)
$(call write,bf16,576)
