const form = document.getElementById("filters");
const flips = [...document.querySelectorAll(".flip")];

function filter() {
  const { perturbation, direction, text } = Object.fromEntries(new FormData(form));
  for (const flip of flips) {
    flip.hidden =
      (perturbation && flip.dataset.perturbation !== perturbation) ||
      (direction && flip.dataset.direction !== direction) ||
      (text && !flip.textContent.toLowerCase().includes(text.toLowerCase()));
  }
  form.querySelector("output").textContent = `${flips.filter((flip) => !flip.hidden).length} shown`;
}

form.addEventListener("input", filter);
form.addEventListener("submit", (event) => event.preventDefault());
filter();
