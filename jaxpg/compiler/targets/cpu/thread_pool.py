"""The native function that distributes a kernel's chunks over the idle cores."""

MAX_THREADS = 64

# A job is { kernel, frame, chunk count, next chunk }. Each thread takes chunks until none is left,
# so the results depend neither on the number of threads, nor on whether they could be started.
SOURCE = f"""
@busy_count = private global i64 0
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)
declare i64 @llvm.smin.i64(i64, i64)

define private ptr @take_chunks(ptr %job) {{
  %fields = load {{ ptr, ptr, i64 }}, ptr %job
  %kernel = extractvalue {{ ptr, ptr, i64 }} %fields, 0
  %frame = extractvalue {{ ptr, ptr, i64 }} %fields, 1
  %chunk_count = extractvalue {{ ptr, ptr, i64 }} %fields, 2
  %next_chunk = getelementptr i64, ptr %job, i64 3
  br label %take_chunk
take_chunk:
  %chunk = atomicrmw add ptr %next_chunk, i64 1 monotonic
  %is_valid = icmp slt i64 %chunk, %chunk_count
  br i1 %is_valid, label %run_chunk, label %done
run_chunk:
  call void %kernel(ptr %frame, i64 %chunk)
  br label %take_chunk
done:
  ret ptr null
}}

define void @jaxpg_run_chunks(
  ptr %kernel, ptr %frame, i64 %chunk_count, i64 %max_threads, i64 %core_count
) {{
entry:
  %job = alloca {{ ptr, ptr, i64, i64 }}
  %thread_ids = alloca i64, i32 {MAX_THREADS}
  %fields.1 = insertvalue {{ ptr, ptr, i64, i64 }} zeroinitializer, ptr %kernel, 0
  %fields.2 = insertvalue {{ ptr, ptr, i64, i64 }} %fields.1, ptr %frame, 1
  %fields.3 = insertvalue {{ ptr, ptr, i64, i64 }} %fields.2, i64 %chunk_count, 2
  store {{ ptr, ptr, i64, i64 }} %fields.3, ptr %job
  %already_busy = atomicrmw add ptr @busy_count, i64 1 monotonic
  %idle_count = sub i64 %core_count, %already_busy
  %thread_limit = call i64 @llvm.smin.i64(i64 %max_threads, i64 %idle_count)
  br label %check_thread_count
check_thread_count:
  %worker_count = phi i64 [0, %entry], [%thread_count, %started]
  %thread_count = add i64 %worker_count, 1
  %needs_worker = icmp slt i64 %thread_count, %thread_limit
  br i1 %needs_worker, label %start_worker, label %run_here
start_worker:
  %new_id = getelementptr i64, ptr %thread_ids, i64 %worker_count
  %error = call i32 @pthread_create(ptr %new_id, ptr null, ptr @take_chunks, ptr %job)
  %has_started = icmp eq i32 %error, 0
  br i1 %has_started, label %started, label %run_here
started:
  atomicrmw add ptr @busy_count, i64 1 monotonic
  br label %check_thread_count
run_here:
  call ptr @take_chunks(ptr %job)
  br label %check_workers
check_workers:
  %joined_count = phi i64 [0, %run_here], [%next_count, %join_worker]
  %has_workers = icmp slt i64 %joined_count, %worker_count
  br i1 %has_workers, label %join_worker, label %done
join_worker:
  %id_pointer = getelementptr i64, ptr %thread_ids, i64 %joined_count
  %thread_id = load i64, ptr %id_pointer
  call i32 @pthread_join(i64 %thread_id, ptr null)
  %next_count = add i64 %joined_count, 1
  br label %check_workers
done:
  atomicrmw sub ptr @busy_count, i64 %thread_count monotonic
  ret void
}}
"""
