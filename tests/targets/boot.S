/* Enters long mode with vectors on, reads SECTORS from the disk to ADDRESS, and calls ENTRY. */

    .code16
    .globl _start
_start:
    cli
    cld
    xor %ax, %ax
    mov %ax, %ds
    mov %ax, %es
    mov $2, %al                 /* the A20 gate */
    out %al, $0x92

    mov $0x1000, %di            /* page tables that map the first gigabyte to itself */
    mov $0xC00, %cx
    xor %eax, %eax
    rep stosl
    movw $0x2003, 0x1000
    movw $0x3003, 0x2000
    mov $0x3000, %di
    mov $0x83, %al
1:  mov %eax, (%di)
    add $0x200000, %eax
    add $8, %di
    cmp $0x4000, %di
    jne 1b
    mov $0x1000, %eax
    mov %eax, %cr3

    mov $0x40620, %eax          /* PAE, SSE and XSAVE */
    mov %eax, %cr4
    mov $0xC0000080, %ecx       /* long mode */
    rdmsr
    or $0x100, %ax
    wrmsr
    lgdt descriptor
    lidt no_handlers            /* so that any fault stops the machine */
    mov $0x80000033, %eax
    mov %eax, %cr0
    ljmp $8, $long_mode

    .code64
long_mode:
    mov $ADDRESS, %esp
    mov $0xD, %eax              /* turn on every vector and mask register that there is */
    xor %ecx, %ecx
    cpuid
    and $0xE7, %eax
    xor %ecx, %ecx
    xor %edx, %edx
    xsetbv

    mov $ADDRESS, %edi
    mov $1, %ebx
read_sector:
    mov $0x1F2, %dx             /* ATA's count, four bytes of address, and the command to read */
    mov %rbx, %rax
    shl $8, %rax
    mov $0x20E000000001, %rcx
    or %rcx, %rax
2:  out %al, %dx
    shr $8, %rax
    inc %dx
    cmp $0x1F8, %dx
    jne 2b
    dec %dx
3:  in %dx, %al
    and $0x88, %al              /* ready, and not busy */
    cmp $8, %al
    jne 3b
    mov $0x1F0, %dx
    mov $256, %ecx
    rep insw
    inc %ebx
    cmp $SECTORS, %ebx
    jbe read_sector

    mov $ENTRY, %eax
    call *%rax
    ud2

segments:
    .quad 0, 0x00209A0000000000
descriptor:
    .word 15
    .long segments
no_handlers:
    .word 0, 0, 0

    .org 510
    .word 0xAA55
