; The native half of the worker pool. RELAX stands for the processor's spin-wait hint.
;
; The pool is an array of 64-bit words, in lines of 16 so that no two threads write one cache line:
;   line 0: kernel, arguments, threads       line 1: groups done       line 2: whether a program is running
;   line 3 + t: groups left in thread t's share, and the end of that share
; A thread takes groups from its own share, then from the others'. So a step finishes even if no worker turns up.
; It reads the step's fields only after it has claimed a group, when the step cannot yet be over.

declare i32 @opwright_yield() ; the system's call that lets another thread run

define internal ptr @share(ptr %pool, i64 %thread) {
  %line = add i64 %thread, 3
  %share = getelementptr [16 x i64], ptr %pool, i64 %line
  ret ptr %share
}

define internal i64 @drain(ptr %pool, i64 %thread) {
entry:
  %share = call ptr @share(ptr %pool, i64 %thread)
  %end.at = getelementptr i64, ptr %share, i64 1
  %arguments.at = getelementptr i64, ptr %pool, i64 1
  br label %look
look:
  %count = phi i64 [0, %entry], [%count, %claim], [%more, %run]
  %left = load atomic i64, ptr %share monotonic, align 8
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %claim, label %out
claim:
  %fewer = sub i64 %left, 1
  %swap = cmpxchg ptr %share, i64 %left, i64 %fewer acquire monotonic
  %won = extractvalue {i64, i1} %swap, 1
  br i1 %won, label %run, label %look
run:
  %end = load i64, ptr %end.at
  %group.wide = sub i64 %end, %left
  %group = trunc i64 %group.wide to i32
  %kernel = load ptr, ptr %pool
  %arguments = load ptr, ptr %arguments.at
  call void %kernel(ptr %arguments, i32 %group)
  %more = add i64 %count, 1
  br label %look
out:
  ret i64 %count
}

define internal void @work(ptr %pool, i64 %me) {
entry:
  %threads.at = getelementptr i64, ptr %pool, i64 2
  %threads = load atomic i64, ptr %threads.at monotonic, align 8
  br label %next
next:
  %turn = phi i64 [0, %entry], [%following, %next]
  %total = phi i64 [0, %entry], [%sum, %next]
  %position = add i64 %me, %turn
  %thread = urem i64 %position, %threads
  %count = call i64 @drain(ptr %pool, i64 %thread)
  %sum = add i64 %total, %count
  %following = add i64 %turn, 1
  %again = icmp ult i64 %following, %threads
  br i1 %again, label %next, label %out
out:
  %done = getelementptr i64, ptr %pool, i64 16
  %before = atomicrmw add ptr %done, i64 %sum release
  ret void
}

; One round of waiting. Now and then it gives way, in case the thread that it waits for has no core.
define internal void @pause(i64 %round) {
  RELAX
  %phase = and i64 %round, 511
  %long = icmp eq i64 %phase, 511
  br i1 %long, label %yield, label %out
yield:
  %ignored = call i32 @opwright_yield()
  br label %out
out:
  ret void
}

; Returns once no program has run for `patience` rounds.
define void @opwright_worker(ptr %pool, i64 %me, i64 %patience) {
entry:
  %share = call ptr @share(ptr %pool, i64 %me)
  %running.at = getelementptr i64, ptr %pool, i64 32
  br label %look
look:
  %round = phi i64 [0, %entry], [0, %busy], [%later, %wait], [0, %tired]
  %left = load atomic i64, ptr %share monotonic, align 8
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %busy, label %wait
busy:
  call void @work(ptr %pool, i64 %me)
  br label %look
wait:
  call void @pause(i64 %round)
  %later = add i64 %round, 1
  %patient = icmp ult i64 %later, %patience
  br i1 %patient, label %look, label %tired
tired:
  %running = load atomic i64, ptr %running.at monotonic, align 8
  %needed = icmp ugt i64 %running, %me
  br i1 %needed, label %look, label %out
out:
  ret void
}

define internal void @spread(ptr %pool, ptr %kernel, ptr %arguments, i64 %groups, i64 %threads) {
entry:
  %arguments.at = getelementptr i64, ptr %pool, i64 1
  %threads.at = getelementptr i64, ptr %pool, i64 2
  %done.at = getelementptr i64, ptr %pool, i64 16
  store ptr %kernel, ptr %pool
  store ptr %arguments, ptr %arguments.at
  store atomic i64 %threads, ptr %threads.at monotonic, align 8
  store atomic i64 0, ptr %done.at monotonic, align 8
  br label %deal
deal:
  %thread = phi i64 [0, %entry], [%following, %deal]
  %start = phi i64 [0, %entry], [%end, %deal]
  %following = add i64 %thread, 1
  %scaled = mul i64 %groups, %following
  %end = udiv i64 %scaled, %threads
  %size = sub i64 %end, %start
  %share = call ptr @share(ptr %pool, i64 %thread)
  %end.at = getelementptr i64, ptr %share, i64 1
  store i64 %end, ptr %end.at
  store atomic i64 %size, ptr %share release, align 8
  %again = icmp ult i64 %following, %threads
  br i1 %again, label %deal, label %join
join:
  call void @work(ptr %pool, i64 0)
  br label %look
look:
  %round = phi i64 [0, %join], [%later, %wait]
  %done = load atomic i64, ptr %done.at acquire, align 8
  %over = icmp eq i64 %done, %groups
  br i1 %over, label %out, label %wait
wait:
  call void @pause(i64 %round)
  %later = add i64 %round, 1
  br label %look
out:
  ret void
}

; A program is rows of three words. First come patches (where to write, slot, offset), then a row of zeros,
; then steps (kernel, arguments, groups), then a row of zeros. If the pool is in use, the caller works alone.
define void @opwright_run(ptr %pool, ptr %program, ptr %slots, i64 %threads) {
entry:
  br label %patches
patches:
  %patch = phi ptr [%program, %entry], [%after, %apply]
  %after = getelementptr i64, ptr %patch, i64 3
  %where = load ptr, ptr %patch
  %patched = icmp eq ptr %where, null
  br i1 %patched, label %begin, label %apply
apply:
  %slot.at = getelementptr i64, ptr %patch, i64 1
  %offset.at = getelementptr i64, ptr %patch, i64 2
  %slot = load i64, ptr %slot.at
  %offset = load i64, ptr %offset.at
  %base.at = getelementptr i64, ptr %slots, i64 %slot
  %base = load i64, ptr %base.at, align 1
  %address = add i64 %base, %offset
  store i64 %address, ptr %where
  br label %patches
begin:
  %running.at = getelementptr i64, ptr %pool, i64 32
  %several = icmp ugt i64 %threads, 1
  br i1 %several, label %take, label %steps
take:
  %swap = cmpxchg ptr %running.at, i64 0, i64 %threads acquire monotonic
  %won = extractvalue {i64, i1} %swap, 1
  br label %steps
steps:
  %pooled = phi i1 [false, %begin], [%won, %take], [%pooled, %together], [%pooled, %alone]
  %step = phi ptr [%after, %begin], [%after, %take], [%next, %together], [%next, %alone]
  %next = getelementptr i64, ptr %step, i64 3
  %kernel = load ptr, ptr %step
  %finished = icmp eq ptr %kernel, null
  br i1 %finished, label %end, label %choose
choose:
  %arguments.at = getelementptr i64, ptr %step, i64 1
  %groups.at = getelementptr i64, ptr %step, i64 2
  %arguments = load ptr, ptr %arguments.at
  %groups = load i64, ptr %groups.at
  %many = icmp ugt i64 %groups, 1
  %worth = and i1 %many, %pooled
  br i1 %worth, label %together, label %alone
together:
  call void @spread(ptr %pool, ptr %kernel, ptr %arguments, i64 %groups, i64 %threads)
  br label %steps
alone:
  %group = phi i64 [0, %choose], [%following, %alone]
  %group.narrow = trunc i64 %group to i32
  call void %kernel(ptr %arguments, i32 %group.narrow)
  %following = add i64 %group, 1
  %again = icmp ult i64 %following, %groups
  br i1 %again, label %alone, label %steps
end:
  br i1 %pooled, label %release, label %out
release:
  store atomic i64 0, ptr %running.at release, align 8
  br label %out
out:
  ret void
}
