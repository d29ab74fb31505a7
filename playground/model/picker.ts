// Picking a file, or dropping one on the page.
import { byId } from "../dom.js";

export function onFileChosen(take: (file: File) => void): void {
  const [input, zone] = [byId<HTMLInputElement>("file"), byId("drop")];
  const hasFiles = (event: DragEvent): boolean => event.dataTransfer?.types.includes("Files") ?? false;
  function choose(file: File | undefined): void {
    if (file === undefined) return;
    byId("file-name").textContent = file.name;
    take(file);
  }

  input.addEventListener("change", () => {
    choose(input.files?.[0]);
    // Otherwise the same file could not be picked twice.
    input.value = "";
  });
  document.addEventListener("dragover", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    zone.classList.add("over");
  });
  document.addEventListener("dragleave", () => zone.classList.remove("over"));
  document.addEventListener("drop", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    zone.classList.remove("over");
    choose(event.dataTransfer?.files[0]);
  });
}
