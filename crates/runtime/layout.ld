/* Puts the code that every container's start runs side by side, in the static executable.
 *
 * The kernel maps an executable 64 KiB at a time, so scattered code takes longer to map than to run.
 * A pattern that is missing, or that matches nothing, costs only time.
 */
SECTIONS
{
  .text.start :
  {
    /* glibc's start-up */
    *crt1.o(.text) *crtbegin*.o(.text) *:libc-start.o(.text) *:libc-tls.o(.text) *:*init*.o(.text)
    *:ctype-info.o(.text) *:cxa_atexit.o(.text) *:*-conf.o(.text) *:*setjmp.o(.text)
    *:dl-support.o(.text) *:dl-reloc*.o(.text) *:dl-tunables.o(.text) *:dl-tls.o(.text)
    *:dl-debug.o(.text) *:dl-*object.o(.text) *:dl-load.o(.text) *:dl-lookup.o(.text)
    *:dl-origin.o(.text) *:dl-setup_hash.o(.text) *:dl-early_allocate.o(.text)

    /* Its allocator, its system calls, and what picks the functions that suit the processor */
    *:malloc.o(.text) *:pthread_mutex_*.o(.text) *:getenv.o(.text) *:exec*.o(.text) *:*sig*.o(.text)
    *:read.o(.text) *:readlink.o(.text) *:close.o(.text) *:syscall.o(.text) *:*brk.o(.text)
    *:mprotect.o(.text) *:getrandom.o(.text) *:getrlimit64.o(.text) *:s_ceilf.o(.text)
    *:*mem???.o(.text) *:mem????.o(.text) *:st????.o(.text) *:str????.o(.text) *:wcs*len.o(.text)
    *:strchrnul.o(.text) *:strncase.o(.text) *:strcasecmp.o(.text) *:strcasecmp_l.o(.text)
    *:mem*(.text.avx .text.evex) *:strlen*(.text.avx .text.evex) *:str*c[hm][pr]-*(.text.avx .text.evex)

    /* Reading the config, its record and the bundle. These are parts of mangled names. */
    *(.text.main .text.*gpukit_runtime* .text.*gpukit_inject3log* .text.*3oci6Bundle4read*)
    *(.text.*3oci6Bundle9container* .text.*MountSpec* .text.*or_empty* .text.*Context*cannot*)
    *(.text.*gpukit_linux4file* .text.*gpukit_linux7program* .text.*gpukit_linux7startup*)
    *(.text.*gpukit_linux9installed* .text.*gpukit_model10capability*)
    *(.text.*gpukit_model*config* .text.*gpukit_model7request*)
    *(.text.*gpukit_node6config* .text.*gpukit_node*record* .text.*gpukit_node7storage*)
    *(.text.*gpukit_node9low_level* .text.*5grant5asked* .text.*5grant6decide*)

    /* The libraries that this takes */
    *(.text.*toml_edit* .text.*toml_parser* .text.*indexmap* .text.*hashbrown*raw* .text.*rustix*)
    *(.text.*serde_json2de* .text.*serde_json4read* .text.*serde_json..de..[MS]*)
    *(.text.*serde_json..read* .text.*serde_json..de..D*deserialize_[bs][ot]* .text.*serde_core*impls*)
    *(.text.*3std3env* .text.*3std4path* .text.*3std2fs* .text.*3std3sys[2-7]* .text.*thread*local*)
    *(.text.*raw_vec* .text.*alloc*vec* .text.*alloc*6string* .text.*alloc3fmt* .text.*__rust_*alloc)
    *(.text.*core3str* .text.*core3fmt* .text.*core*option* .text.*core*hash* .text.*core3mem*)
    *(.text.*core*iter* .text.*core3ptr* .text.*core3ops* .text.*core6result* .text.*core3ffi*)
    *(.text.*SlicePartialEq* .text.*BTreeMap*Drop*)
  }
}
INSERT BEFORE .text;
